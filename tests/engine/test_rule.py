import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import dense_attention, kept_mask
from tiny import patterns, random_pattern
from torch.nn.attention.flex_attention import flex_attention

from flexdkv import Pattern
from flexdkv.architecture import Architecture


@pytest.mark.parametrize(
    ("geometry", "bits", "context", "dropped"),
    [
        ((128, 128, 1024), [1, 0], 1408, range(128, 256)),
        ((128, 128, 1024), [0, 1], 1408, range(256, 384)),
        ((128, 128, 1024), [1, 0], 1300, range(128, 148)),
        ((128, 128, 1024), [0, 1], 1300, range(148, 276)),
        ((128, 128, 1024), [0, 0], 1152, []),
        ((128, 128, 1024), [0, 0], 1153, [128]),
        ((128, 128, 1024), [0, 0], 1409, range(129, 385)),  # token 128 is beyond the last bin, and stays
        ((2, 2, 4), [1, 0, 1], 11, [3, 4]),
    ],
)
def test_specification_vectors(geometry, bits, context, dropped):
    pattern = Pattern([[bits]], *geometry)
    assert (~pattern.token_mask(context))[0, 0].nonzero()[:, 0].tolist() == list(dropped)
    assert pattern.kept_tokens(context).item() == context - len(dropped)


def test_physical_ratio_vector():
    assert Pattern([[[1, 0, 1], [0, 0, 0]]]).kept_share(1536) == pytest.approx(5 / 6)


@given(patterns(), st.integers(1, 300))
def test_token_mask_is_the_rule(pattern, context):
    expected = torch.stack([kept_mask(pattern, layer, context) for layer in range(pattern.layers)])
    assert torch.equal(pattern.token_mask(context), expected)
    assert torch.equal(pattern.kept_tokens(context), expected.sum(-1))


@given(patterns(), st.floats(0, 1))
def test_at_spends_the_budget_on_the_best_bins(pattern, part):
    least = (pattern.sink + pattern.recent) / pattern.length
    keep = min(max(least + part * (1 - least), 1e-9), 1)
    tight = pattern.at(keep)
    one_bin = pattern.block / (pattern.length * pattern.layers * pattern.kv_heads)
    assert keep - one_bin - 1e-6 < tight.token_mask(pattern.length).double().mean() <= keep + 1e-6
    if tight.bits.any() and not tight.bits.all():
        assert pattern.scores[tight.bits].min() >= pattern.scores[~tight.bits].max()


def test_ties_go_to_the_lower_index():
    pattern = Pattern(torch.ones(1, 1, 4), 1, 0, 0, scores=torch.tensor([[[0.9, 0.5, 0.5, 0.1]]]))
    assert pattern.at(0.5).bits.flatten().tolist() == [True, True, False, False]


def test_keep_counts_a_sliding_layer_as_its_window():
    architecture = Architecture("toy", 1, 1, 16, (None, 20))
    pattern = Pattern(torch.ones(2, 1, 10), 10, 0, 0, scores=torch.rand(2, 1, 10), architecture=architecture)
    assert pattern.at(0.5).kept_tokens(100).flatten().tolist() == [40, 20]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("queries", [1, 7, 207])
def test_block_mask_serves_plain_flex_attention(queries, device):
    pattern, context, length = random_pattern(), 200, 207
    torch.manual_seed(0)
    q = torch.randn(1, 6, queries, 16, device=device)
    k, v = torch.randn(2, 1, 2, length, 16, device=device)
    mask = pattern.block_mask(1, context, queries, length, group=3, device=device)
    allowed = torch.ones(2, length, length, dtype=torch.bool).tril()
    allowed[:, context:, :context] &= kept_mask(pattern, 1, context)[:, None]
    expected = dense_attention(q[0], k[0], v[0], allowed[:, -queries:], 0.25)
    torch.testing.assert_close(flex_attention(q, k, v, block_mask=mask, enable_gqa=True)[0], expected.float())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Pattern(torch.ones(2, 3)), "shape"),
        (lambda: Pattern(torch.full((1, 1, 2), 2)), "0 and 1"),
        (lambda: Pattern(torch.ones(1, 1, 2), block=0), "block"),
        (lambda: Pattern(torch.ones(1, 1, 2), scores=torch.ones(2)), "scores"),
        (lambda: Pattern(torch.ones(1, 1, 2)).at(0.95), "no scores"),
        (lambda: random_pattern().at(0.01), "always stay take 0.059"),
        (lambda: random_pattern().at(35), "at most 1"),
        (lambda: random_pattern().at(float("nan")), "at most 1"),
        (lambda: random_pattern().token_mask(0), "at least one token"),
    ],
)
def test_bad_arguments_name_their_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
