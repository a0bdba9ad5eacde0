"""The kernels build for each card. The fake card refuses a launch that needs more shared memory than it has."""

import pytest
import torch
from rig import make_pair, on_card, users_step
from tiny import left_padded, random_ids
from torch import bfloat16, float16, float32

import flexdkv
from flexdkv.learning.attention import gated_attention

STORED = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def ask(model, cache, tokens):
    return model(random_ids(tokens, cache.batch_size), cache=cache.fork())


def largest_buffer(gpu):
    return max(x.numel() for x in gpu.buffers)


@pytest.mark.parametrize(
    ("card", "dtype", "kv_dtype", "width", "group", "tokens", "template"),
    [
        ("H100", bfloat16, None, 128, 4, 1, "decoding"),
        ("H100", bfloat16, "fp8", 128, 4, 40, "general"),
        ("H100", bfloat16, None, 256, 4, 40, "general"),
        ("A100", bfloat16, "int8", 96, 7, 1, "decoding"),
        ("A100", float16, None, 128, 4, 40, "general"),
        ("L4", float16, None, 256, 4, 40, "general"),
        ("L4", bfloat16, "fp8", 256, 4, 16, "decoding"),
        ("L4", float32, None, 128, 1, 70, "general"),
        ("T4", float16, None, 128, 1, 1, "decoding"),
        ("T4", float16, "int8", 256, 4, 40, "general"),
    ],
    ids=str,
)
def test_attention_reads_the_pages_where_they_lie(card, dtype, kv_dtype, width, group, tokens, template):
    with on_card(card) as gpu:
        model, _ = make_pair(
            width=width, group=group, dtype=dtype, kv_dtype=kv_dtype, method=flexdkv.KeepAll()
        )
        cache = flexdkv.prefill(model, random_ids(3000))
        ask(model, cache, tokens)
    (launch,) = gpu.templates()
    assert launch.template == template
    assert launch.dtypes["arg_K"] == launch.dtypes["arg_V"] == STORED.get(kv_dtype, dtype)
    assert largest_buffer(gpu) < 2 * 3000 * width


def test_rows_are_split_to_fill_the_card():
    splits = {}
    for card, batch in ("H100", 1), ("H100", 16), ("L4", 16):
        with on_card(card) as gpu:
            model, _ = make_pair()
            ask(model, flexdkv.prefill(model, random_ids(70, batch)), 4)
        (launch,) = gpu.templates()
        _, rows, splits[card, batch] = launch.grid
        assert launch.template == "decoding"
        assert rows * splits[card, batch] >= gpu.card.multiprocessors
    assert splits["H100", 1] > splits["H100", 16] > splits["L4", 16]


def test_mixed_lengths_share_their_graphs():
    with on_card("A100") as gpu:
        model, _ = make_pair("gemma2", dtype=bfloat16, num_hidden_layers=4, sliding_window=100)
        for lengths in (300, 20), (2, 3), (64, 63), (1500, 700):
            ids, mask = left_padded([random_ids(n)[0] for n in lengths])
            model.generate(ids, attention_mask=mask, max_new_tokens=3)
            assert len(gpu.sources) == 2  # a sliding layer and a full one


def test_questions_share_their_graphs():
    with on_card("A100") as gpu:
        model, _ = make_pair(dtype=bfloat16)
        for context, tokens in (300, 40), (5, 17), (64, 32), (1000, 33), (129, 128), (300, 500):
            ask(model, flexdkv.prefill(model, random_ids(context)), tokens)
    assert len(gpu.sources) <= 2  # for one block of queries, and for more


def test_four_bits_are_widened_only_for_several_tokens():
    with on_card("H100") as gpu:
        model, _ = make_pair(width=128, dtype=bfloat16, kv_dtype="int4", method=flexdkv.KeepAll())
        cache = flexdkv.prefill(model, random_ids(3000))
        ask(model, cache, 1)
        assert any(torch.uint8 in x.dtypes.values() for x in gpu.launches)
        assert not gpu.templates()
        assert largest_buffer(gpu) < 3000 * 128
        ask(model, cache, 4)
        assert [x.dtypes["arg_K"] for x in gpu.templates()] == [bfloat16]


def test_a_users_step_is_one_graph(monkeypatch):
    # As in a new process. Dynamo loses this global's reset after FlexAttention, so the second step compiles too.
    monkeypatch.setattr("kernels._internals.layer.layer._ACTIVE_KERNEL_FUNCS.global_var", None)
    with on_card("A100") as gpu:
        model, _ = make_pair(dtype=bfloat16, method=flexdkv.KeepAll())
        cache = flexdkv.prefill(model, random_ids(3000))
        cache.reserve(4)
        step, graphs = users_step(gpu, model), []
        for _ in range(4):
            step(random_ids(1), cache)
            graphs.append(len(gpu.sources))
    assert graphs[0] == 1
    assert graphs[1] == graphs[3] <= 2
    assert [x.template for x in gpu.templates()] == ["decoding"] * 4
    assert largest_buffer(gpu) < 2 * 3000 * 64


@pytest.mark.parametrize(
    ("card", "dtype", "width"), [("L4", bfloat16, 128), ("L4", bfloat16, 256), ("T4", float16, 256)], ids=str
)
def test_the_learners_kernels_fit(card, dtype, width):
    q, k, v, *context = (torch.randn(2, n, width, dtype=dtype) for n in (8, 4, 4, 300, 300))
    bias, visible = torch.zeros(2, 300, requires_grad=True), torch.ones(8, 4, dtype=torch.bool)
    with on_card(card) as gpu, torch.enable_grad():
        gated_attention(q.requires_grad_(), k, v, visible, bias, context, None).sum().backward()
    assert [x.template for x in gpu.templates()] == ["general", "backward"]
