"""Every method through `generate` and through a loop of your own, at a length that nothing was tuned to."""

import pytest
import torch
from contenders import cache_bytes
from measuring import Stopwatch, synchronised
from shapes import MAIN_SHAPE, NEW_TOKENS, load, pattern_of, prompt

import flexdkv
from flexdkv.methods.named import NAMED

LENGTH = 2500
METHODS = [
    "stock",
    "distance-kv",
    "distance-kv-int8",
    "distance-kv-int4",
    "struct-kv",
    "residual-kv",
    "freq-depth-kv",
]


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_interfaces(benchmark, method):
    model, stopwatch = flexdkv.unpatch(load(MAIN_SHAPE)), Stopwatch()
    if method != "stock":
        flexdkv.patch(model, **NAMED[method] | {"pattern": NAMED[method]["pattern"] or pattern_of(model)})
    output = model.generate(prompt(LENGTH), max_new_tokens=3, return_dict_in_generate=True)  # compiles
    options = {"cache": output.cache, "max_new_tokens": NEW_TOKENS, "streamer": stopwatch}
    token = model.generate(output.sequences, **options)[:, -1:]

    @synchronised
    def loop(token):
        for _ in range(NEW_TOKENS):
            token = model(token, cache=output.cache).logits.argmax(-1)

    benchmark.pedantic(loop, (token,), rounds=1)
    benchmark.extra_info["generate_ms"] = stopwatch.figures()["ms_per_token"]
    benchmark.extra_info["loop_ms"] = 1000 * benchmark.stats["median"] / NEW_TOKENS
    benchmark.extra_info["cache_mb"] = cache_bytes(output.cache) / 1e6
    flexdkv.unpatch(model)
