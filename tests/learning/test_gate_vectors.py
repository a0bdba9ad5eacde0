"""The worked examples of the method's specification, and the budget threshold."""

import random
from collections import Counter

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from flexdkv.learning import gates, paper
from flexdkv.learning.statistics import mean_interval, wilson_interval


def near(actual, expected):
    assert_close(actual, tensor(expected), atol=1e-4, rtol=0)


def test_hard_concrete():
    near(gates.open_probability(tensor(0.0)), 0.8318)
    near(gates.hard_concrete(tensor(0.0), tensor([0.1, 0.5, 0.9])), [0, 0.5, 1])
    near(gates.hard_concrete(tensor(1.0), tensor(0.4)), 0.7511)


def test_open_probability_is_how_often_a_gate_opens():
    uniform = (torch.arange(100_000) + 0.5) / 100_000
    near(
        (gates.hard_concrete(tensor(-2.0), uniform) > 0).float().mean(),
        gates.open_probability(tensor(-2.0)).item(),
    )


def test_group_union():
    near(gates.group_union(tensor([[[0.5], [0.5]]]), 1), [[[0.75]]])
    rows = tensor([[[1, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]])
    assert gates.group_union(rows, 2).tolist() == [[[1, 0, 1], [0, 0, 0]]]


def test_a_closed_gate_has_no_weight_and_no_gradient():
    values = tensor([1, 0.5, 0], requires_grad=True)
    weights = gates.log_gates(values).softmax(0)
    near(weights, [2 / 3, 1 / 3, 0])
    weights[0].backward()
    near(values.grad, [2 / 9, -4 / 9, 0])


def test_top_k_breaks_ties_by_index():
    assert gates.top_k(tensor([0.9, 0.5, 0.5, 0.1]), 0.5).tolist() == [True, True, False, False]


@pytest.mark.parametrize(("shape", "ones"), [((32, 32, 1013), 207_462), ((28, 28, 1013), 158_838)])
def test_top_k_counts(shape, ones):
    assert gates.top_k(torch.zeros(shape), 0.2).sum() == ones


def test_initialisation():
    log_alpha = paper.initial_log_alpha(tensor([0, 0.2, 0.5, 0.1]))  # the mean is 0.2
    near(log_alpha[:3], [-1.9513, -0.7513, 1.0487])
    near(gates.open_probability(log_alpha[:3]), [0.4127, 0.7, 0.9338])


def test_schedule():
    assert [paper.penalty_weight(step) for step in (0, 1, 2, 3, 43)] == [0.125, 0.25, 0.375, 0.5, 0.5]


@pytest.mark.parametrize("bins", [4, 5, 8, 245])
def test_a_manifest_covers_every_bin(bins):
    contexts = paper.manifest(bins, random.Random(0))
    assert len(contexts) == -(-bins // 4)
    assert all(len(set(context)) == 4 for context in contexts)
    assert set(Counter(where for context in contexts for where in context)) == set(range(bins))


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_the_threshold_meets_the_budget_and_has_the_right_gradient(share):
    torch.manual_seed(0)
    scores = (3 * torch.randn(40, dtype=torch.float64)).requires_grad_()
    threshold = gates.budget_threshold(scores, share)
    assert gates.open_probability(scores - threshold).mean().item() == pytest.approx(share, abs=1e-6)
    threshold.backward()
    nudge = 1e-3 * torch.randn_like(scores)
    moved = gates.budget_threshold(scores + nudge, share) - threshold
    assert moved.item() == pytest.approx((scores.grad @ nudge).item(), abs=2e-6)


def test_intervals():
    assert wilson_interval(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert wilson_interval(0, 0) == (0, 1)
    assert mean_interval([1, 3]) == pytest.approx((0.04, 3.96), abs=1e-3)
