"""Attention by pages and products of a few rows, against a dense reference in float64."""

import copy

import numpy as np
import pytest
import torch
from torch.profiler import profile
from torch.testing import assert_close
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from flexdkv.attention.split_k import split_k_attention
from flexdkv.cache.metadata import work_items
from flexdkv.cache.pages import PAGE, Pages, pack_nibbles, widen
from flexdkv.engine.linear import RowProducts, head_forward

INT4, FP8 = torch.uint8, torch.float8_e4m3fn
KINDS = [torch.float32, torch.bfloat16, torch.float16, torch.int8, FP8, INT4]
# Pages out of order and shared; a row that has slid; one with no page; one whose last pages are empty.
TABLE = np.array([[5, 2, 7, 9], [0, 0, 3, 8], [0, 0, 0, 0], [5, 1, 6, 0], [4, 0, 0, 0]], np.int32)
LENGTHS = [4 * PAGE, 3 * PAGE + 9, 0, PAGE + 3, 3]
SCALE = 0.2


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def random_numbers(dtype, *shape):
    """What is stored, and what it stands for."""
    if dtype == INT4:
        codes = torch.randint(16, shape)
        return pack_nibbles(codes), codes.double() - 7.5
    stored = (torch.randint(-128, 128, shape) if dtype == torch.int8 else torch.randn(shape)).to(dtype)
    return stored, stored.double()


def random_pool(dtype, width, device, count=10, contiguous=False):
    """Pages, and their keys and values in float64."""
    (stored_keys, keys), (stored_values, values) = (random_numbers(dtype, count, PAGE, width) for _ in "kv")
    if not contiguous:
        stored_keys = stored_keys.mT.contiguous().mT.detach()
    scales = []
    if dtype.itemsize == 1:
        scales = [torch.rand(count, PAGE) / keys.std().item()]
        scales = [scales[0].half(), torch.rand(count, PAGE).half()] if dtype == INT4 else scales
    for numbers, scale in zip((keys, values), scales, strict=False):
        numbers *= scale[..., None]
    return Pages(*(x.to(device) for x in (stored_keys, stored_values, *scales))), keys, values


def queries(lengths, tokens, group, width):
    last = torch.tensor(lengths)[:, None] - torch.arange(tokens, 0, -1)
    return torch.randn(len(lengths), tokens, group, width), last.int()


def reference(q, keys, values, table, last, softcap=None, window=None, first=None):
    out, lse = torch.zeros_like(q), torch.full(q.shape[:-1], -torch.inf)
    for row, token in np.ndindex(*last.shape):
        stop = int(last[row, token]) + 1
        begin = max(0 if first is None else int(first[row]), stop - (window or stop))
        index = np.array([i for i in range(begin, stop) if table[row, i // PAGE] > 0], int)
        slots = table[row, index // PAGE], index % PAGE
        logits = q[row, token].double() @ keys[slots].T * SCALE
        logits = logits if softcap is None else softcap * (logits / softcap).tanh()
        out[row, token], lse[row, token] = logits.softmax(-1) @ values[slots], logits.logsumexp(-1)
    return out, lse


def run(attention, q, pages, table, last, softcap=None, window=None, first=None):
    """Calls `attention` with every size that varies marked as such."""
    device, work = pages.keys.device, work_items(table)
    q, last, work = q.to(device), last.to(device), type(work)(*(x.to(device) for x in work))
    first = None if first is None else first.to(device)
    for x in (q, last, first, *pages, *work):
        if x is not None:
            torch._dynamo.maybe_mark_dynamic(x, 0)
    for x in (q, last, work.by_row):
        torch._dynamo.maybe_mark_dynamic(x, 1)
    return tuple(x.cpu() for x in attention(q, pages, work, last, SCALE, softcap, window, first))


def check(attention, q, pool, table, last, **rule):
    pages, keys, values = pool
    expected = reference(q, keys, values, table, last, **rule)
    actual = run(attention, q, pages, table, last, **rule)
    assert_close(actual, expected, rtol=1e-4, atol=2e-5 * values.abs().max().item(), equal_nan=True)


def compiled(function=split_k_attention):
    return torch.compile(function, fullgraph=True, dynamic=False)


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize("width", [16, 64, 80, 96, 128, 256])
def test_widening_is_exact(dtype, width, device):
    stored, numbers = random_numbers(dtype, 3, PAGE, width)
    assert torch.equal(widen(stored.to(device)).cpu(), numbers.float())


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize(("tokens", "group", "width"), [(1, 3, 64), (5, 1, 80), (2, 7, 128)])
@pytest.mark.parametrize(
    "rule", [{}, {"softcap": 2.0, "window": 70}, {"first": torch.tensor([4, 0, 4, 66, 4], dtype=torch.int32)}]
)
def test_eager(dtype, tokens, group, width, rule, device):
    q, last = queries(LENGTHS, tokens, group, width)
    check(split_k_attention, q, random_pool(dtype, width, device), TABLE, last, **rule)


@pytest.mark.parametrize(
    ("dtype", "tokens", "group", "width", "contiguous", "rule"),
    [
        (torch.bfloat16, 1, 3, 64, False, {}),
        (torch.float16, 3, 1, 80, True, {"softcap": 2.0, "window": 70}),
        (INT4, 3, 2, 80, True, {"first": torch.full((5,), 4, dtype=torch.int32)}),
    ],
)
def test_one_graph_serves_all_sizes(dtype, tokens, group, width, contiguous, rule, device):
    attention = compiled()
    q, last = queries(LENGTHS, tokens, group, width)
    check(attention, q, random_pool(dtype, width, device, contiguous=contiguous), TABLE, last, **rule)
    pool = random_pool(dtype, width, device, 41, contiguous)
    rule = {name: value[:2].clone() if name == "first" else value for name, value in rule.items()}
    long = np.random.default_rng(0).permutation(40).reshape(2, 20) + 1
    with torch.compiler.set_stance("fail_on_recompile"):
        for table, lengths in [(long, [20 * PAGE, 700]), ([[3], [0]], [9, 0]), ([[0], [0]], [0, 0])]:
            q, last = queries(lengths, 2 * tokens - 1, group, width)
            check(attention, q, pool, np.array(table, np.int32), last, **rule)


@pytest.mark.parametrize("attention", [split_k_attention, compiled()], ids=["eager", "compiled"])
def test_nan_reaches_only_the_queries_that_see_it(attention, device):
    pages, keys, values = pool = random_pool(torch.float32, 16, device)
    for tensor in (keys, pages.keys):
        tensor[1, 3:] = tensor[6] = tensor[8, 8] = torch.nan  # only row 1 sees any
    q, last = queries(LENGTHS, 1, 2, 16)
    assert reference(q, keys, values, TABLE, last)[0].isnan().flatten(1).any(1).tolist() == [0, 1, 0, 0, 0]
    check(attention, q, pool, TABLE, last)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, FP8, INT4])
def test_a_step_copies_no_pages(dtype, device):
    @compiled
    def step(q, pages, work, last, page, slot, tokens):
        for tensor, token in zip(pages, tokens, strict=False):
            tensor[page, slot] = token
        return split_k_attention(q, pages, work, last, SCALE, None, None)

    pages, keys, values = random_pool(dtype, 64, device, 101)
    table, (q, last) = np.arange(1, 101, dtype=np.int32).reshape(2, 50), queries([50 * PAGE] * 2, 1, 2, 64)
    page, slot, work = torch.tensor([50, 100]), torch.tensor([PAGE - 1] * 2), work_items(table)
    tokens = [x[0, :2].clone() for x in pages if x is not None]
    keys[page, slot], values[page, slot] = keys[0, :2].clone(), values[0, :2].clone()
    work = type(work)(*(x.to(device) for x in work))
    arguments = q.to(device), pages, work, last.to(device), page.to(device), slot.to(device), tokens
    actual = tuple(x.cpu() for x in step(*arguments))
    assert_close(actual, reference(q, keys, values, table, last), rtol=1e-4, atol=1e-3)
    with profile(profile_memory=True) as profiler:
        step(*arguments)
    events = profiler.events()
    largest = max(max(event.cpu_memory_usage, event.device_memory_usage) for event in events)
    assert 0 < largest < pages.keys.nbytes / 2


def linear_pair(inputs, outputs, dtype):
    """A layer, and the same numbers in float64."""
    layer = torch.nn.Linear(inputs, outputs, dtype=torch.float32 if dtype == torch.int8 else dtype)
    exact = copy.deepcopy(layer).double()
    if dtype == torch.int8:
        quantize_(layer, Int8WeightOnlyConfig())
        layer.weight.zero_point.random_(-3, 4)
        exact.weight.data = layer.weight.dequantize().double()
    return layer, exact


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", [(64, 96), (50, 7)])
@torch.no_grad()
def test_row_products_eager(dtype, shape):
    layer, exact = linear_pair(*shape, dtype)
    for rows in range(1, 9):
        x = torch.randn(rows, 1, shape[0], dtype=layer.weight.dtype)
        with RowProducts():
            actual = layer(x)
        assert_close(actual, exact(x.double()).to(x.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@torch.no_grad()
def test_a_large_head_is_compiled_and_never_widened(dtype):
    head, exact = linear_pair(128, 2**13, dtype)
    for rows in (1, 2, 4, 5, 8):
        x = torch.randn(rows, 1, 128, dtype=head.weight.dtype)
        with torch.compiler.set_stance("fail_on_recompile" if rows in (4, 8) else "default"):
            assert_close(head_forward(head, x), exact(x.double()).to(x.dtype))
        with profile(profile_memory=True) as profiler:
            head_forward(head, x)
        assert max(event.cpu_memory_usage for event in profiler.events()) < head.weight.numel()
