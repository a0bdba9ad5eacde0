"""The generated CUDA kernels give the reference's numbers in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Reference, assert_close, generate_logits, kept_mask
from rig import make_pair, on_card, users_step
from tiny import left_padded, patterns, random_ids, random_pattern, tiny_model
from torch import bfloat16, float16, float32
from torch.nn.functional import scaled_dot_product_attention

import flexdkv
from flexdkv.attention import dense
from flexdkv.engine import compile
from flexdkv.learning.attention import gated_attention


@pytest.fixture
def gpu():
    with on_card("L4", multiprocessors=1) as gpu:  # the interpreter's time goes by blocks
        yield gpu


def assert_near(actual, expected, share):
    assert (actual.float() - expected).norm() < share * expected.norm()


def answer(model, ids, context):
    """The logits of the tokens after a context."""
    return model(ids[:, context:], cache=flexdkv.prefill(model, ids[:, :context])).logits[0]


@pytest.mark.parametrize("lengths", [(1,), (2, 4, 16), (17, 33), (100, 127, 128, 129)], ids=str)
def test_any_pattern_context_and_question(gpu, lengths):
    model = tiny_model(num_hidden_layers=1, num_attention_heads=2)
    reference = Reference(model)

    for tokens in lengths:

        @settings(max_examples=6 if tokens < 100 else 3)
        @given(pattern=patterns(1, 2), context=st.sampled_from([63, 1, 64, 65, 127, 128, 129, 400]))
        def check(tokens, pattern, context):
            ids = random_ids(context + tokens, seed=context)
            reference.kept = lambda layer, context: kept_mask(pattern, layer, context)
            flexdkv.patch(model, pattern)
            assert_close(answer(model, ids, context), reference.logits(ids[0], [(0, context)])[context:])
            assert [x.template for x in gpu.templates()] == ["decoding" if tokens <= 64 else "general"]

        check(tokens)
    assert len(gpu.sources) <= 2


def test_a_padded_batch_decodes(gpu):
    model, reference = make_pair(width=96, group=7, dtype=float32, num_hidden_layers=2)
    rows = [random_ids(n, seed=n)[0] for n in (300, 9)]
    ids, mask = left_padded(rows)
    sequences, logits, _ = generate_logits(model, ids, attention_mask=mask, max_new_tokens=4)
    for row, sequence, own in zip(rows, sequences, logits, strict=True):
        expected = reference.logits(torch.cat([row, sequence[-4:]]), [(0, len(row))])
        assert_close(own, expected[len(row) - 1 : -1])
    assert len(gpu.sources) == 1


def test_forks_share_pages_and_take_padded_questions(gpu):
    model, reference = make_pair(dtype=float32)
    context = random_ids(400)
    cache = flexdkv.prefill(model, context)
    cache.batch_repeat_interleave(2)
    forks = {lengths: cache.fork() for lengths in [(3, 1), (2, 4)]}
    for lengths, fork in forks.items():
        questions = [random_ids(n, seed=n)[0] for n in lengths]
        ids, mask = left_padded(questions)
        logits = model(ids, attention_mask=torch.cat([mask.new_ones(2, 400), mask], 1), cache=fork).logits
        for question, own in zip(questions, logits, strict=True):
            expected = reference.logits(torch.cat([context[0], question]), [(0, 400)])
            assert_close(own[-len(question) :], expected[400:])
    assert len(gpu.templates()) == 2


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_sliding_window_with_capped_logits(gpu, tokens):
    config = {"sliding_window": 70, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}
    model, reference = make_pair("gemma2", dtype=float32, num_hidden_layers=2, **config)
    for context in 30, 197, 198:
        ids = random_ids(context + tokens)
        assert_close(answer(model, ids, context), reference.logits(ids[0], [(0, context)])[context:])
    assert len(gpu.templates()) == 6


@pytest.mark.parametrize(
    ("kv_dtype", "dtype", "width", "tokens", "rounding"),
    [
        (None, float16, 256, 20, 0.01),
        ("int8", bfloat16, 128, 1, 0.08),
        ("fp8", float32, 64, 20, 0.15),
        ("int4", float32, 64, 1, 0.4),
        ("int4", float32, 64, 20, 0.4),
    ],
    ids=str,
)
def test_stored_formats(gpu, kv_dtype, dtype, width, tokens, rounding):
    model, reference = make_pair(width=width, dtype=dtype, kv_dtype=kv_dtype)
    ids = random_ids(300 + tokens)
    logits = answer(model, ids, 300)
    assert len(gpu.sources) == 1
    assert_near(logits, reference.logits(ids[0], [(0, 300)])[300:], rounding)
    # The uncompiled path reads the same rounded numbers, so it must be far nearer.
    flexdkv.patch(model, random_pattern(1), kv_dtype=kv_dtype, compile=False)
    assert_near(
        logits, answer(model, ids, 300).float(), {bfloat16: 0.04, float16: 0.01, float32: 0.002}[dtype]
    )


def test_a_codecs_archives_join_the_pages(gpu):
    method, ids = flexdkv.ResidualKV(full_layers=(0,)), random_ids(503)
    model = tiny_model()
    expected = answer(flexdkv.patch(model, method, compile=False), ids, 500)
    assert_close(answer(flexdkv.patch(model, method), ids, 500), expected)
    assert len(gpu.templates()) == 4  # the pages and the archive, in each layer


def test_a_users_step(gpu):
    model, reference = make_pair(dtype=float32)
    ids = random_ids(303)
    cache = flexdkv.prefill(model, ids[:, :300])
    cache.reserve(3)
    step = users_step(gpu, model)
    logits = torch.cat([step(token.clone(), cache)[0] for token in ids[:, 300:].split(1, 1)])
    assert_close(logits, reference.logits(ids[0], [(0, 300)])[300:])
    assert cache.get_seq_length() == 303


def gate_gradients(dtype, cap):
    torch.manual_seed(0)
    q, k, v, *context = (torch.randn(1, n, 16).to(dtype) for n in (9, 4, 4, 130, 130))
    bias = torch.rand(1, 130).log().where(torch.rand(1, 130) < 0.7, -torch.inf)
    leaves = [x.requires_grad_() for x in (q, k, v, bias)]
    with torch.enable_grad():
        out = gated_attention(q, k, v, torch.ones(9, 4, dtype=torch.bool).tril(), bias, context, cap)
        return out, *torch.autograd.grad(out, leaves, torch.randn_like(out))


def test_the_learners_gradients_are_the_cpus():
    expected = gate_gradients(float16, 5.0)
    with on_card("L4") as gpu:
        for actual, wanted in zip(gate_gradients(float16, 5.0), expected, strict=True):
            assert_near(actual, wanted.float(), 0.01)
    assert [x.template for x in gpu.templates()] == ["general", "backward"]


def test_bfloat16_runs_uncompiled_on_a_t4():
    compile._warn_uncompiled.cache_clear()
    expected = gate_gradients(bfloat16, None)
    with on_card("T4") as gpu, pytest.warns(UserWarning, match="bfloat16 needs Ampere") as caught:
        model, reference = make_pair(dtype=bfloat16)
        ids = random_ids(300)
        sequences, logits, _ = generate_logits(model, ids, max_new_tokens=4)
        torch.testing.assert_close(gate_gradients(bfloat16, None), expected)
    assert len(caught) == 1
    assert not gpu.sources
    assert_near(logits[0], reference.logits(sequences[0], [(0, 300)])[299:-1], 0.05)


@pytest.mark.parametrize(
    ("card", "dtype", "kv_heads"),
    [("T4", float16, [8]), ("T4", bfloat16, []), ("A100", float32, [8]), ("A100", bfloat16, [2])],
    ids=str,
)
def test_prefill_avoids_the_quadratic_kernel(monkeypatch, card, dtype, kv_heads):
    """Flash and cuDNN need Ampere and 16 bits. The third fused kernel takes no groups, nor bfloat16 on a T4."""
    seen = []

    def noting(q, k, v, **options):
        seen.append(k.shape[1])
        return scaled_dot_product_attention(q, k, v, **options)

    monkeypatch.setattr(dense, "scaled_dot_product_attention", noting)
    with on_card(card):
        model, reference = make_pair(dtype=dtype)
        ids = random_ids(300)
        seen.clear()
        assert_near(model(ids).logits[0], reference.logits(ids[0], []), 0.05)
    assert set(seen) == set(kv_heads)
