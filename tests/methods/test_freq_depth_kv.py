import math

import pytest
import torch
from reference import assert_close
from tiny import random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import FreqDepthKV
from flexdkv.methods.depth import layer_blocks, principal_coordinates
from flexdkv.methods.depth_routing import Sharing, route
from flexdkv.methods.rotation import Rotation
from flexdkv.methods.seams import Strip

TOKENS = 128


def sharings(keys, values=None):
    """One for each head, from keys [layers, heads, TOKENS, D]."""
    q = torch.randn(*keys.shape[:2], 2, TOKENS + 32, 16, generator=torch.Generator().manual_seed(0))
    values = keys if values is None else values
    strips = [
        Strip(0, *own[:2], torch.arange(TOKENS), slice(0, TOKENS), own[2])
        for own in zip(keys, values, q, strict=True)
    ]
    return Sharing.of_block(tuple(range(len(keys))), [Sharing.probe(strip) for strip in strips])


def rebuilt(sharing, exact):
    """[layers, 2, TOKENS, D], in the tokens' own order."""
    rows = [torch.cat([a.tensors["own"], a.tensors["shared"]], 1) for a in sharing.archives(exact)]
    return torch.stack(rows)[:, :, sharing.order.argsort()]


@pytest.mark.parametrize(
    ("layers", "sizes"), [(32, [2, 4, 4, 4, 4, 4, 4, 4, 2]), (9, [2, 4, 1, 2]), (3, [2, 1]), (1, [1])]
)
def test_block_layout(layers, sizes):
    blocks = layer_blocks(list(range(layers)), 4)
    assert [len(block) for block in blocks] == sizes
    assert sum(blocks, ()) == tuple(range(layers))


@pytest.mark.parametrize("exact", [0, 8, TOKENS])
def test_shared_rows_equal_an_explicit_dct(exact):
    keys, values = torch.randn(2, 4, 1, TOKENS, 16)
    (sharing,) = sharings(keys, values)
    k, i = torch.arange(4.0)[:, None], torch.arange(4.0)
    dct = torch.cos(math.pi * (2 * i + 1) * k / 8) * torch.where(k == 0, 1 / 4, 2 / 4).sqrt()
    torch.testing.assert_close(dct @ dct.T, torch.eye(4))
    coefficients = torch.einsum("kl,lxtd->kxtd", dct, torch.cat([keys, values], 1))
    coefficients[1:, :, sharing.order[exact:]] = 0
    torch.testing.assert_close(rebuilt(sharing, exact), torch.einsum("kl,kxtd->lxtd", dct, coefficients))


def test_sharing_before_and_after_rotation_agree():
    keys, rotation, positions = (
        torch.randn(4, 1, TOKENS, 16),
        Rotation(0.5 ** torch.arange(8)),
        torch.arange(TOKENS),
    )
    unrotated = torch.stack([rotation.joined(k, k, positions) for k in keys])
    torch.testing.assert_close(rotation.joined(keys.mean(0), keys.mean(0), positions), unrotated.mean(0))


def test_only_the_head_whose_layers_differ_is_upgraded():
    keys = torch.randn(1, 3, TOKENS, 16).repeat(4, 1, 1, 1)
    keys[:, 1] += torch.randn(4, TOKENS, 16)
    heads = sharings(keys)
    assert heads[0].errors[0] < 1e-9
    assert route(heads, 0.5) == [0, TOKENS, 0]


def test_the_one_token_that_differs_comes_back_exact():
    keys = torch.randn(1, 1, TOKENS, 16).repeat(4, 1, 1, 1)
    keys[2, 0, 77] += 1
    (sharing,) = sharings(keys)
    assert sharing.order[0] == 77
    torch.testing.assert_close(rebuilt(sharing, 1)[:, 0], keys[:, 0])


def test_errors_fall_with_r_and_bytes_meet_each_budget():
    heads = sharings(torch.randn(4, 6, TOKENS, 16) * torch.arange(1, 7)[:, None, None])
    assert (heads[0].errors.diff() <= 0).all()
    budgets = [0.25, 0.3, 0.5, 0.8, 1.0]
    shares = [sum(TOKENS + 3 * exact for exact in route(heads, budget)) / (24 * TOKENS) for budget in budgets]
    assert shares == sorted(shares)
    assert all(budget - 0.1 < share <= budget for budget, share in zip(budgets, shares, strict=True))


def test_full_rank_pca_is_lossless():
    x = torch.randn(300, 64) + 3
    coordinates, basis, mean = principal_coordinates(x, torch.rand(64) + 0.5, 64)
    torch.testing.assert_close(coordinates @ basis + mean, x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", [FreqDepthKV(0.3), FreqDepthKV(0.6, "dct")], ids=["pca", "dct"])
def test_the_budget_counts_everything_and_prefill_is_dense(method):
    model, ids = tiny_model(num_hidden_layers=8), random_ids(4000)
    with torch.no_grad():
        dense = model(ids, logits_to_keep=1).logits
        output = flexdkv.patch(model, method, compile=False)(ids, logits_to_keep=1)
    assert_close(output.logits, dense)
    unspent = 0.02 if method.basis == "pca" else 0.06  # the published modes are coarse steps
    assert method.budget - unspent < output.cache.nbytes / (4000 * 8 * 2 * 2 * 16 * 4) <= method.budget


def test_refusals():
    with pytest.raises(ValueError, match=r"at least 0\.375"):
        flexdkv.patch(tiny_model(num_hidden_layers=8), FreqDepthKV(0.3, "dct"))
    with pytest.raises(ValueError, match="same tokens"):
        flexdkv.patch(tiny_model(), random_pattern(), kv_dtype=FreqDepthKV())
