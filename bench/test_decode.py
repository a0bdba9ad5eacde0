"""Decoding through `generate`, from a cache that is already filled."""

import pytest
import torch
from contenders import CONTENDERS
from shapes import KEEP, LENGTHS, LONGEST, MAIN_SHAPE, NEW_TOKENS, ON_GPU, load
from timing import time_generate

from flexdkv.hf.support import inspect_model

BOTH = pytest.mark.parametrize("contender", ["stock", "flexdkv"])
MIDDLE = LENGTHS[MAIN_SHAPE][2]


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


@pytest.mark.parametrize("contender", ["compiled-dense", "flexdkv-int8", "flexdkv-int4"])
@pytest.mark.skipif(not ON_GPU, reason="fills a GPU")
def test_card_full(benchmark, contender):
    model = load(MAIN_SHAPE)
    torch.cuda.empty_cache()
    sequence = (
        inspect_model(model).dense_bytes(LONGEST, 2)
        * {"compiled-dense": 1, "flexdkv-int8": KEEP * 0.51, "flexdkv-int4": KEEP * 0.26}[contender]
    )
    batch = benchmark.extra_info["batch"] = int(0.85 * torch.cuda.mem_get_info()[0] / sequence)
    time_generate(benchmark, model, contender, LONGEST, batch=batch)


@pytest.mark.parametrize("contender", ["compiled-dense", "flexdkv-int8"])
def test_int8_weights(benchmark, contender):
    time_generate(benchmark, load(MAIN_SHAPE, "int8"), contender, LONGEST)
