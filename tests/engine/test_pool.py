"""Packing and attention over the pool, against dense attention under the rule's mask."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import dense_attention, kept_mask
from tiny import patterns, random_pattern

from flexdkv.hf.decode import attend_to_pool
from flexdkv.pool.attention import Step, kernel_options
from flexdkv.pool.codec import SLOT_CODECS, widen
from flexdkv.pool.compiling import compile_settings
from flexdkv.attention.dense import Scoring, blocked_attention, causal_attention
from flexdkv.pool.pack import empty_layout, pack
from flexdkv.methods.seams import BLOCK

WIDTH = 16
contexts = st.sampled_from([1, 2, 127, 128, 129, 255, 256, 257]) | st.integers(1, 700)
questions = st.sampled_from([2, 19, 31, 32, 127, 128, 129, 260])
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def packed(pattern, layer, k, v, context, scoring, *, codec="plain", compiled=False):
    codec = SLOT_CODECS[codec]
    constants = torch.cat([codec.fit(*pair, scoring) for pair in zip(k, v, strict=True)])
    layout = empty_layout(codec, constants, k, scoring.window)
    keep = pattern.token_mask(context, layer) | (scoring.window is not None)
    before = np.zeros(len(k), np.int64)
    keep = keep.expand(len(k), -1, -1)
    pack(layout, k[:, :, :context], v[:, :, :context], keep, before, before + context, compiled=compiled)
    return layout


def check_attention(
    pattern, context, question, *, batch, group, dtype, scoring, device, codec="plain", compiled=False
):
    """Pack a context, append a question, decode two tokens, and compare every output."""
    torch.manual_seed(context)
    layer, heads, length = pattern.layers - 1, pattern.kv_heads, context + question + 2
    q = torch.randn(batch, heads * group, length, WIDTH).to(device, dtype)
    k, v = torch.randn(2, batch, heads, length, WIDTH).to(device, dtype)
    allowed = torch.ones(heads, length, length, dtype=torch.bool).tril()
    if scoring.window:
        allowed = allowed.triu(1 - scoring.window)
    else:
        allowed[:, :, :context] &= kept_mask(pattern, layer, context)[:, None]

    engine, outputs = SimpleNamespace(compiles=lambda _: compiled), []
    with torch.no_grad(), compile_settings():
        layout = packed(pattern, layer, k, v, context, scoring, codec=codec, compiled=compiled)
        for start, stop in [(context, length - 2), (length - 2, length - 1), (length - 1, length)]:
            layout.reserve(np.full(batch, start), stop - start)
            position = torch.full((batch,), start, dtype=torch.int32, device=device)
            step = Step.of(position, torch.ones(batch, stop - start, dtype=torch.bool, device=device))
            new = (x[:, :, start:stop] for x in (q, k, v))
            outputs.append(attend_to_pool(engine, layout.state(), step, *new, scoring))
    tolerance = {"plain": TOLERANCE[dtype], "int8": 0.06, "fp8": 0.35}[codec]
    for row, actual in enumerate(torch.cat(outputs, 2)):
        expected = dense_attention(q[row, :, context:], k[row], v[row], allowed[:, context:], *scoring[:2])
        torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=0)
    return outputs


@pytest.mark.parametrize(
    ("group", "heads", "batch", "dtype", "scoring"),
    [
        (1, 1, 1, torch.float32, Scoring(0.25)),
        (2, 2, 2, torch.bfloat16, Scoring(0.25)),
        (3, 3, 1, torch.float32, Scoring(0.25)),
        (4, 2, 3, torch.float16, Scoring(0.25)),
        (6, 1, 2, torch.float32, Scoring(0.5, softcap=2.0, window=150)),
        (7, 2, 2, torch.float32, Scoring(0.25)),
    ],
    ids=lambda value: str(value) if isinstance(value, int | torch.dtype) else "",
)
@given(data=st.data(), context=contexts, question=questions)
def test_compiled_attention_equals_the_dense_reference(
    group, heads, batch, dtype, scoring, device, data, context, question
):
    pattern = data.draw(patterns(kv_heads=heads))
    check_attention(
        pattern,
        context,
        question,
        batch=batch,
        group=group,
        dtype=dtype,
        scoring=scoring,
        device=device,
        compiled=True,
    )


@settings(max_examples=80)
@given(
    pattern=patterns(),
    context=contexts,
    question=questions,
    batch=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7]),
    dtype=st.sampled_from(list(TOLERANCE)),
    scoring=st.builds(
        Scoring, st.just(0.25), st.sampled_from([None, 2.0]), st.sampled_from([None, None, 5, 128, 129])
    ),
)
def test_uncompiled_attention_equals_the_dense_reference(
    device, pattern, context, question, batch, group, dtype, scoring
):
    check_attention(
        pattern, context, question, batch=batch, group=group, dtype=dtype, scoring=scoring, device=device
    )


@pytest.mark.parametrize("codec", ["int8", "fp8"])
@settings(max_examples=10)
@given(pattern=patterns(kv_heads=2), context=contexts, question=questions)
def test_eight_bit_attention_is_near_the_reference_and_equal_compiled(
    codec, device, pattern, context, question
):
    options = {
        "batch": 2,
        "group": 2,
        "dtype": torch.float32,
        "scoring": Scoring(0.25),
        "device": device,
        "codec": codec,
    }
    plain = check_attention(pattern, context, question, **options)
    compiled = check_attention(pattern, context, question, **options, compiled=True)
    # A number on a rounding edge may go either way, so compare the bulk.
    assert (torch.cat(compiled, 2) - torch.cat(plain, 2)).abs().median() < 1e-4


def test_widening_fp8_gives_every_finite_number_exactly():
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    finite = numbers.float().isfinite()
    assert torch.equal(widen(numbers)[finite], numbers.float()[finite])


@pytest.mark.parametrize("compiled", [False, True])
@given(pattern=patterns(kv_heads=2), context=contexts)
def test_packing_keeps_exactly_the_rules_tokens_and_little_room(compiled, device, pattern, context):
    k, v = torch.randn(2, 2, 2, context, WIDTH, device=device)
    with compile_settings():
        layout = packed(pattern, 0, k, v, context, Scoring(1.0), compiled=compiled)
    kept = kept_mask(pattern, 0, context).repeat(2, 1)
    assert layout.lengths(np.full(2, context)).tolist() == kept.sum(1).tolist()
    for page, dense in zip(layout.pool.pages, (k, v), strict=True):
        for blocks, tokens, mask in zip(layout.blocks, dense.flatten(0, 1), kept, strict=True):
            assert torch.equal(page[blocks[blocks >= 0]].flatten(0, 1)[: mask.sum()], tokens[mask])
    assert layout.pool.size * BLOCK <= kept.sum() + 2 * BLOCK * len(kept)


@pytest.mark.parametrize("attention", [causal_attention, blocked_attention])
@given(
    length=contexts,
    softcap=st.sampled_from([None, 2.0]),
    window=st.sampled_from([None, 1, 127, 128, 129, 255, 256, 257, 300]),
)
def test_prefill_attention_equals_the_dense_reference(attention, device, length, softcap, window):
    q, (k, v) = (
        torch.randn(1, 6, length, WIDTH, device=device),
        torch.randn(2, 1, 2, length, WIDTH, device=device),
    )
    allowed = torch.ones(2, length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    expected = dense_attention(q[0], k[0], v[0], allowed, 0.25, softcap)
    torch.testing.assert_close(attention(q, k, v, Scoring(0.25, softcap, window))[0], expected.float())


@pytest.fixture
def bfloat16_products(monkeypatch):
    """Takes the path of CPUs that multiply in bfloat16, and fails if the fused kernel runs instead."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr("flexdkv.attention.dense.scaled_dot_product_attention", None)


@pytest.mark.parametrize("window", [None, 300])
def test_bfloat16_prefill_keeps_its_precision_under_large_logits(bfloat16_products, window):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 6, 1100, WIDTH).bfloat16(), torch.randn(2, 1, 2, 1100, WIDTH).bfloat16()
    q[..., 0] = k[..., 0] = 20  # logits near 100, where bfloat16 has steps of 0.5
    allowed = torch.ones(2, 1100, 1100, dtype=torch.bool).tril().triu(1 - (window or 1100))
    expected = dense_attention(q[0], k[0], v[0], allowed, 0.25)
    error = causal_attention(q, k, v, Scoring(0.25, None, window))[0] - expected
    assert error.norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("question", [2, 40, 300])
@pytest.mark.parametrize("scoring", [Scoring(0.25), Scoring(0.25, 2.0), Scoring(0.25, None, 1200)])
def test_bfloat16_turns_by_products_equal_the_dense_reference(bfloat16_products, question, scoring):
    options = {"batch": 2, "group": 3, "dtype": torch.bfloat16, "scoring": scoring, "device": "cpu"}
    check_attention(random_pattern(), 1500, question, **options)


def test_a_pool_past_32_bit_offsets_is_refused_before_it_is_allocated():
    layout = empty_layout(SLOT_CODECS["plain"], torch.empty(8, 0), torch.empty(1, 128), None)
    with pytest.raises(ValueError, match=r"2\^31"):
        layout.reserve(np.zeros(1, np.int64), 2**21)
    assert layout.pool.size == 0


@pytest.mark.parametrize(("capability", "tuned"), [((9, 0), True), ((8, 6), False), ((12, 0), False)])
def test_tiles_are_chosen_only_for_the_gpu_that_they_were_measured_on(monkeypatch, capability, tuned):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    q = SimpleNamespace(is_cuda=True, device=0, shape=(8, 1, 4, 128), dtype=torch.bfloat16)
    assert ("BLOCK_N" in kernel_options(q, q, decoding=True)) == tuned
