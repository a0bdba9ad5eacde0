"""Baselines and ablations, against vectors worked out from each method's own rule."""

import pytest
import torch
from tiny import random_pattern

from flexdkv.pattern import Pattern, baselines
from flexdkv.pattern.ablations import ABLATIONS, ablate


def kept(pattern, context, layer=0, head=0):
    return pattern.token_mask(context)[layer, head].nonzero().flatten().tolist()


def test_streaming_llm_keeps_sink_and_window():
    pattern = Pattern(**baselines.streaming_llm(1, 1, window=6))
    assert kept(pattern, 16) == [*range(4), *range(10, 16)]
    assert kept(pattern, 10) == list(range(10))
    assert len(kept(pattern, 200_000)) == 10


def test_duo_attention_streams_the_lowest_gates():
    gates = torch.tensor([[0.9, -0.1], [0.4, 1.0]])
    pattern = Pattern(**baselines.duo_attention(gates, 0.5, sink=2, recent=3))
    assert pattern.bits[..., 0].tolist() == [[True, False], [False, True]]
    assert kept(pattern, 10, head=1) == [0, 1, 7, 8, 9]
    assert kept(pattern, 10) == list(range(10))
    assert baselines.duo_attention(gates, 0)["bits"].all()
    assert not baselines.duo_attention(gates, 1)["bits"].any()


@pytest.mark.parametrize("sparsity", [0.1, 0.25, 0.5, 0.77])
def test_duo_attention_agrees_with_the_quantile(sparsity):
    gates = torch.rand(4, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    assert torch.equal(
        baselines.duo_attention(gates, sparsity)["bits"][..., 0], gates >= gates.quantile(sparsity)
    )


def test_duo_attention_clips_then_breaks_ties_by_index():
    pattern = Pattern(**baselines.duo_attention(torch.tensor([[1.0, 1.0], [1.3, 1.0]]), 0.5))
    assert pattern.bits.flatten().tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("ratio", "full"), [(0.5, [1, 0, 0, 0]), (0.6, [1, 0, 0, 1]), (1, [1] * 4), (0, [0] * 4)]
)
def test_kvzip_keeps_heads_strictly_above_its_threshold(ratio, full):
    pattern = Pattern(**baselines.kvzip(torch.tensor([[0.9, 0.1], [0.5, 0.7]]), ratio, sink=3))
    assert pattern.bits.flatten().int().tolist() == full
    assert kept(pattern, 50, head=1) == list(range(50 if ratio == 1 else 3))


@pytest.mark.parametrize(
    ("alpha", "beta", "span"), [(-1024, 0.125, 128), (1024, 0.25, 2048), (0, 0.3, 1280), (2048, 1, 4096)]
)
def test_moa_spans(alpha, beta, span):
    pattern = Pattern(**baselines.moa(torch.tensor([[alpha]]), torch.tensor([[beta]]), 4096))
    assert kept(pattern, 4096) == [*range(64), *range(4096 - span + 64, 4096)]


def test_moa_window_is_fixed_by_the_total_length():
    pattern = Pattern(**baselines.moa(torch.tensor([[1024]]), torch.tensor([[0.25]]), 4096))
    assert kept(pattern, 3072) == [*range(64), *range(1088, 3072)]


@pytest.mark.parametrize("context", [150, 340])
@pytest.mark.parametrize("name", ABLATIONS)
def test_ablations_take_the_same_bytes_and_keep_other_tokens(name, context):
    pattern = random_pattern(4, 4).at(0.4, context)
    ablated = ablate(pattern, name, context)
    lost = int(pattern.kept_tokens(context).sum() - ablated.kept_tokens(context).sum())
    assert 0 <= lost < pattern.block
    assert not torch.equal(ablated.token_mask(context), pattern.token_mask(context))
    assert torch.equal(ablated.bits, ablate(pattern, name, context).bits)


def test_each_ablation_removes_the_structure_that_it_names():
    pattern = random_pattern(4, 4).at(0.4)
    bits = {name: ablate(pattern, name, pattern.length).bits.flatten(0, 1) for name in ABLATIONS}
    per_head, per_bin = pattern.bits.flatten(0, 1).sum(1), pattern.bits.flatten(0, 1).sum(0)

    whole, absent = bits["head-only"].all(1), ~bits["head-only"].any(1)
    assert (~whole & ~absent).sum() <= 1  # the head that takes the remainder
    assert per_head[whole].min() >= per_head[absent].max()
    whole, absent = bits["distance-only"].all(0), ~bits["distance-only"].any(0)
    assert (~whole & ~absent).sum() <= 1
    assert per_bin[whole].min() >= per_bin[absent].max()
    assert torch.equal(bits["distance-shuffled"].sum(1), per_head)
    assert not torch.equal(bits["shuffled"].sum(1), per_head)
