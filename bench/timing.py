"""The two ways to time a contender: in this process, or as a program."""

import gc
import json
import os
import subprocess

import torch
from contenders import CONTENDERS, cache_bytes
from measuring import peak_memory, synchronised
from shapes import NEW_TOKENS, load, prompt, random_context


def time_generate(
    benchmark,
    model,
    contender,
    length,
    *,
    batch=1,
    question=1,
    kept_at=None,
    new_tokens=NEW_TOKENS,
    **options,
):
    """The whole call is timed, with `generate`'s own set-up, the pool's growth and a GPU's graph capture.

    A pattern keeps KEEP of the bytes at `kept_at` tokens; by default, at the longest length.
    """
    ids, figures = prompt(length + question, batch), benchmark.extra_info
    # Stock transformers needs a cache for each beam; ours shares one.
    rows = batch * options.get("num_beams", 1) if contender == "stock" else batch

    @synchronised
    def answer(cache, tokens=new_tokens):
        model.generate(
            ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=tokens, **options
        )

    with CONTENDERS[contender](model, random_context(model, length), rows, kept_at) as fresh:
        answer(fresh(), min(new_tokens, 3))  # compiles
        with peak_memory(figures):
            cache = fresh()
            figures["cache_mb"] = cache_bytes(cache) / 1e6
            answer(cache, min(new_tokens, 3))
        del cache
        benchmark.pedantic(answer, setup=synchronised(lambda: ((fresh(),), {})), rounds=3)
    seconds = benchmark.stats["median"]
    figures |= {"ms_per_token": 1000 * seconds / new_tokens, "tokens_per_s": batch * new_tokens / seconds}


def time_program(benchmark, command, environment=None):
    """A program that prints its figures as JSON."""
    load.cache_clear()  # a GPU has room for one model
    gc.collect()
    torch.cuda.empty_cache()
    options = {"env": os.environ | (environment or {}), "stdout": subprocess.PIPE, "check": True}
    result = benchmark.pedantic(subprocess.run, ([str(part) for part in command],), options)
    benchmark.extra_info |= json.loads(result.stdout.splitlines()[-1])
