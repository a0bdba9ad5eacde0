"""Decoding through `generate`, from a cache that is already filled."""

import pytest
import torch
from contenders import CONTENDERS, cache_bytes
from measuring import peak_memory, synchronised
from shapes import KEEP, LENGTHS, LONGEST, MAIN_SHAPE, NEW_TOKENS, ON_GPU, load, prompt, random_context

from flexdkv.hf.support import inspect_model

BOTH = pytest.mark.parametrize("contender", ["stock", "flexdkv"])
MIDDLE = LENGTHS[MAIN_SHAPE][2]


def time_generate(
    benchmark, model, contender, length, *, batch=1, question=1, new_tokens=NEW_TOKENS, **options
):
    """The whole call is timed, with `generate`'s own set-up, the pool's growth and a GPU's graph capture."""
    ids, figures = prompt(length + question, batch), benchmark.extra_info
    # Stock transformers needs a cache for each beam; ours shares one.
    rows = batch * options.get("num_beams", 1) if contender == "stock" else batch

    @synchronised
    def answer(cache, tokens=new_tokens):
        model.generate(
            ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=tokens, **options
        )

    with CONTENDERS[contender](model, random_context(model, length), rows) as fresh:
        answer(fresh(), min(new_tokens, 3))  # compiles
        with peak_memory(figures):
            cache = fresh()
            figures["cache_mb"] = cache_bytes(cache) / 1e6
            answer(cache, min(new_tokens, 3))
        del cache
        benchmark.pedantic(answer, setup=synchronised(lambda: ((fresh(),), {})), rounds=3)
    seconds = benchmark.stats["median"]
    figures |= {"ms_per_token": 1000 * seconds / new_tokens, "tokens_per_s": batch * new_tokens / seconds}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize(
    ("shape", "length"), [(shape, n) for shape, lengths in LENGTHS.items() for n in lengths]
)
def test_decode(benchmark, shape, length, contender):
    time_generate(benchmark, load(shape), contender, length)


@BOTH
@pytest.mark.parametrize("batch", [4, 16])
def test_batch(benchmark, batch, contender):
    time_generate(benchmark, load(MAIN_SHAPE), contender, MIDDLE, batch=batch, new_tokens=NEW_TOKENS // 4)


@BOTH
@pytest.mark.parametrize("length", [16, MIDDLE])
def test_beams(benchmark, length, contender):
    time_generate(benchmark, load(MAIN_SHAPE), contender, length, num_beams=4, new_tokens=NEW_TOKENS // 2)


@BOTH
@pytest.mark.parametrize("question", [4, 32, 200, 1024])
def test_later_turn(benchmark, question, contender):
    """The time to a turn's first token. The longest turn is pruned on a CPU, where the window is shorter."""
    time_generate(benchmark, load(MAIN_SHAPE), contender, MIDDLE, question=question, new_tokens=1)


@pytest.mark.parametrize("contender", ["compiled-dense", "flexdkv-int8"])
@pytest.mark.skipif(not ON_GPU, reason="fills a GPU")
def test_card_full(benchmark, contender):
    model = load(MAIN_SHAPE)
    torch.cuda.empty_cache()
    sequence = inspect_model(model).dense_bytes(LONGEST, 2) * (
        1 if contender == "compiled-dense" else KEEP * 0.51
    )
    batch = benchmark.extra_info["batch"] = int(0.85 * torch.cuda.mem_get_info()[0] / sequence)
    time_generate(benchmark, model, contender, LONGEST, batch=batch)


@pytest.mark.parametrize("contender", ["compiled-dense", "flexdkv-int8"])
@pytest.mark.skipif(not ON_GPU, reason="torchao's int8 weights are meant for a GPU")
def test_int8_weights(benchmark, contender):
    time_generate(benchmark, load(MAIN_SHAPE, "int8"), contender, LONGEST)
