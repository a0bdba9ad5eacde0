"""Packing and attention over pages, against dense attention under the rule's mask."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import dense_attention, kept_mask
from tiny import patterns, random_pattern

from flexdkv.attention.dense import Scoring, blocked_attention, causal_attention
from flexdkv.cache.metadata import PagedLayer
from flexdkv.cache.pages import PAGE, widen
from flexdkv.cache.pool import Pool
from flexdkv.cache.quantize import FORMATS, Statistics
from flexdkv.cache.turn import TurnWriter, empty_batch
from flexdkv.engine.extend import attend_to_pages
from flexdkv.engine.tokens import Tokens

WIDTH = 16
contexts = st.sampled_from([1, 2, 63, 64, 65, 127, 128, 129, 257]) | st.integers(1, 700)
questions = st.sampled_from([2, 19, 31, 32, 127, 128, 129, 260])
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def packed(keep, k, v, scoring, format="plain"):
    """A batch of one layer that holds the tokens of k, v [B, heads, T, D] that `keep` [heads, T] marks."""
    pool, (size, heads, context) = Pool(FORMATS[format], len(keep), (scoring.window,)), (len(k), *keep.shape)
    writer, constants = TurnWriter(empty_batch(pool, size), np.ones((size, context), bool)), []
    for own_k, own_v in zip(k, v, strict=True):
        first = torch.stack([x[range(heads), keep.int().argmax(1)] for x in (own_k, own_v)], 1)
        facts = torch.ones_like(own_k[:, 0]), first, keep.any(1).to(k.device), scoring.softcap is not None
        constants.append(pool.format.fit(Statistics(own_k, own_v, *facts)))
    writer.add_layer(0, constants, k)
    writer.write(0, k, v, keep.expand(size, -1, -1).numpy(), np.tile(np.arange(context), (size, 1)))
    return writer.finish([])


@torch.no_grad()
def check_attention(
    pattern,
    context,
    question,
    *,
    batch,
    group,
    dtype,
    scoring,
    device,
    width=WIDTH,
    format="plain",
    compiled=False,
):
    """Pack a context, append a question, decode two tokens, and compare every output.

    The last of several sequences starts its question with a pad.
    """
    torch.manual_seed(context)
    layer, heads, length = pattern.layers - 1, pattern.kv_heads, context + question + 2
    q = torch.randn(batch, heads * group, length, width).to(device, dtype)
    k, v = torch.randn(2, batch, heads, length, width).to(device, dtype)
    keep, real = (
        kept_mask(pattern, layer, context) | (scoring.window is not None),
        np.ones((batch, length), bool),
    )
    real[-1, context] = batch == 1

    engine, outputs = SimpleNamespace(compiles=lambda *_: compiled), []
    cache = packed(keep, k, v, scoring, format)
    for start, stop in [(context, length - 2), (length - 2, length - 1), (length - 1, length)]:
        cache = cache.reserved(stop - start)
        positions = Tokens(q, real[:, start:stop], None).positions(cache.lengths)
        paged = PagedLayer(cache.pool.format, cache.pool.layers[0], cache.metadata[0])
        with patch("flexdkv.engine.extend._LONG_CPU_TURN", 10**6):  # so that no length slips past the kernel
            outputs.append(
                attend_to_pages(engine, paged, positions, *(x[:, :, start:stop] for x in (q, k, v)), scoring)
            )
        cache = cache.advanced(real[:, start:stop], is_turn=False)

    for row, actual in enumerate(torch.cat(outputs, 2)):
        own_q, own_k, own_v = (x[row][:, real[row]] for x in (q, k, v))
        allowed = (
            torch.ones(heads, *[own_k.shape[1]] * 2, dtype=torch.bool)
            .tril()
            .triu(1 - (scoring.window or length))
        )
        allowed[:, :, :context] &= keep[:, None]
        expected = dense_attention(own_q[:, context:], own_k, own_v, allowed[:, context:], *scoring[:2])
        error = actual[:, real[row, context:]].double() - expected
        if format == "plain":
            assert error.abs().max() < TOLERANCE[dtype]
        else:
            assert error.norm() < {"int8": 0.035, "fp8": 0.07, "int4": 0.25}[format] * expected.norm()
    return [outputs[0][:, :, 1:], *outputs[1:]]  # without the pad


@pytest.mark.parametrize(
    ("group", "heads", "batch", "width", "dtype", "softcap", "window"),
    [
        (1, 1, 1, 16, torch.float32, None, None),
        (2, 2, 2, 64, torch.bfloat16, None, None),
        (3, 3, 1, 96, torch.float32, None, None),
        (4, 2, 3, 128, torch.float16, None, None),
        (6, 1, 2, 16, torch.float32, 2.0, 150),
        (7, 2, 2, 16, torch.float32, None, None),
    ],
    ids=str,
)
@settings(max_examples=15)
@given(data=st.data(), context=contexts, question=questions)
def test_compiled_attention_equals_the_dense_reference(
    group, heads, batch, width, dtype, softcap, window, device, data, context, question
):
    shape = {"batch": batch, "group": group, "width": width, "dtype": dtype, "device": device}
    pattern, scoring = data.draw(patterns(kv_heads=heads)), Scoring(width**-0.5, softcap, window)
    check_attention(pattern, context, question, **shape, scoring=scoring, compiled=True)


@settings(max_examples=80)
@given(
    pattern=patterns(),
    context=contexts,
    question=questions,
    batch=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7]),
    dtype=st.sampled_from(list(TOLERANCE)),
    scoring=st.builds(
        Scoring, st.just(0.25), st.sampled_from([None, 2.0]), st.sampled_from([None, None, 5, 64, 65])
    ),
)
def test_uncompiled_attention_equals_the_dense_reference(
    device, pattern, context, question, batch, group, dtype, scoring
):
    check_attention(
        pattern, context, question, batch=batch, group=group, dtype=dtype, scoring=scoring, device=device
    )


@pytest.mark.parametrize(
    ("format", "width", "window"),
    [("int8", 16, None), ("fp8", 16, None), ("int4", 64, None), ("int4", 48, 100)],
)
@settings(max_examples=10)
@given(pattern=patterns(kv_heads=2), context=contexts, question=questions)
def test_quantised_attention_is_near_the_reference_and_equal_compiled(
    format, width, window, device, pattern, context, question
):
    shape = {
        "batch": 2,
        "group": 2,
        "width": width,
        "dtype": torch.float32,
        "device": device,
        "format": format,
    }
    scoring = Scoring(width**-0.5, None, window)
    plain = check_attention(pattern, context, question, **shape, scoring=scoring)
    compiled = check_attention(pattern, context, question, **shape, scoring=scoring, compiled=True)
    # A number on a rounding edge may go either way, so compare the bulk, of each pass by itself.
    for one, other in zip(plain, compiled, strict=True):
        assert (one - other).abs().median() < 1e-4


def test_widening_fp8_gives_every_finite_number_exactly():
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    finite = numbers.float().isfinite()
    assert torch.equal(widen(numbers)[finite], numbers.float()[finite])


@given(pattern=patterns(kv_heads=2), context=contexts)
def test_packing_keeps_exactly_the_rules_tokens_and_no_spare_page(device, pattern, context):
    (k, v), kept = torch.randn(2, 2, 2, context, WIDTH, device=device), kept_mask(pattern, 0, context)
    batch = packed(kept, k, v, Scoring(1.0))
    for index, sequence in enumerate(batch.sequences):
        assert np.array_equal(sequence.stored(0, context), kept)
        assert (sequence.table[0] > 0).sum(1).tolist() == (-(-kept.sum(1) // PAGE)).tolist()
        for pages, dense in zip(batch.pool.layers[0].tensors(), (k, v), strict=True):
            for table, tokens, mask in zip(sequence.table[0], dense[index], kept, strict=True):
                assert torch.equal(pages[table].flatten(0, 1)[: mask.sum()], tokens[mask])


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
    q, (k, v) = torch.randn(1, 6, 2100, WIDTH).bfloat16(), torch.randn(2, 1, 2, 2100, WIDTH).bfloat16()
    q[..., 0] = k[..., 0] = 20  # logits near 100, where bfloat16 has steps of 0.5
    allowed = torch.ones(2, 2100, 2100, dtype=torch.bool).tril().triu(1 - (window or 2100))
    expected = dense_attention(q[0], k[0], v[0], allowed, 0.25)
    error = causal_attention(q, k, v, Scoring(0.25, None, window))[0] - expected
    assert error.norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("question", [2, 40, 300])
@pytest.mark.parametrize("scoring", [Scoring(0.25), Scoring(0.25, 2.0), Scoring(0.25, None, 1200)])
def test_bfloat16_turns_by_products_equal_the_dense_reference(bfloat16_products, question, scoring):
    options = {"batch": 2, "group": 3, "dtype": torch.bfloat16, "scoring": scoring, "device": "cpu"}
    check_attention(random_pattern(), 1500, question, **options)


def test_a_pool_past_32_bit_offsets_is_refused_before_it_is_allocated():
    k = torch.zeros(1, 8, 1, 128)
    batch = packed(torch.ones(8, 1, dtype=torch.bool), k, k, Scoring(1.0))
    with pytest.raises(ValueError, match=r"2\^31"):
        batch.reserved(2**21)
    assert len(batch.pool.layers[0].keys) == 9
