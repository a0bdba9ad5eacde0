"""Decode attention by pages, beside the time of only reading the same tokens' 16-bit bytes."""

from functools import partial

import numpy as np
import pytest
import torch
from measuring import synchronised

from flexdkv.attention.split_k import split_k_attention
from flexdkv.cache.metadata import Work, work_items
from flexdkv.cache.pages import PAGE, Pages
from flexdkv.engine.compile import run_compiled
from flexdkv.torch_private import varying

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS = 30  # each with pages of its own, so that they come from memory
SHAPES = {  # each row's pages, the group, the width
    "smollm2-135m": ([5, 37, 80], 3, 64),
    "smollm2-135m-batch-8": ([5, 20, 44] * 8, 3, 64),
    "smollm2-135m-short": ([2, 2, 2], 3, 64),
    "granite-350m": ([60, 120, 200, 308], 4, 64),
    "smollm2-1.7b": ([10, 70] * 16, 1, 64),
    "llama-3.1-8b": ([20, 60] * 4, 4, 128),
    "qwen2.5-7b": ([20, 60] * 2, 7, 128),
}


def random_pages(count, width, bits):
    dtype = {16: torch.bfloat16, 8: torch.int8, 4: torch.uint8}[bits]
    keys = (
        torch.empty(count, width // 2 if bits == 4 else width, PAGE, dtype=dtype, device=DEVICE)
        .random_(100)
        .mT.detach()
    )
    scale = torch.full((count, PAGE), 1e-3, device=DEVICE)
    scales = {16: [], 8: [scale], 4: [scale.bfloat16(), scale.bfloat16()]}[bits]
    return Pages(*(varying(x, 0) for x in (keys, keys.contiguous(), *scales)))


def reading(counts, width):
    layers = [torch.ones(sum(counts), PAGE, width, device=DEVICE) for _ in range(LAYERS)]  # 4 bytes: K and V
    return lambda: [layer.sum() for layer in layers]


def attending(counts, group, width, bits):
    listed = np.arange(max(counts)) < np.array(counts)[:, None]
    items, by_row = work_items(np.where(listed, listed.cumsum().reshape(listed.shape), 0))
    work = Work(varying(items.to(DEVICE), 0), varying(by_row.to(DEVICE), 0, 1))
    q = varying(torch.randn(len(counts), 1, group, width, device=DEVICE) / 100, 0)
    last = varying(torch.tensor(counts, dtype=torch.int32, device=DEVICE)[:, None] * PAGE - 9, 0)
    layers = [random_pages(sum(counts) + 1, width, bits) for _ in range(LAYERS)]
    attention = partial(run_compiled, split_k_attention, q.device)
    return lambda: [attention(q, pages, work, last, width**-0.5, None, None) for pages in layers]


@pytest.mark.parametrize("bits", ["read", 16, 8, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention(benchmark, shape, bits):
    counts, group, width = SHAPES[shape]
    step = reading(counts, width) if bits == "read" else attending(counts, group, width, bits)
    benchmark.group = f"attention, {shape}"
    benchmark.pedantic(synchronised(step), rounds=15, warmup_rounds=1)
