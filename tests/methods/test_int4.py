"""4-bit pages: their size, keys like Qwen2.5's, and crops of any length."""

import pytest
import torch
from reference import assert_close
from tiny import random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import KeepAll


@torch.no_grad()
def error(model, ids, context):
    """Of the last 50 logits, against the same tokens unquantised, as a share of the logits' spread."""
    logits = []
    for kv_dtype in (None, "int4"):
        cache = flexdkv.prefill(
            flexdkv.patch(model, KeepAll(), kv_dtype=kv_dtype, compile=False), ids[:, :context]
        )
        logits.append(model(ids[:, context:], cache=cache).logits[:, -50:])
    return ((logits[1] - logits[0]).std() / logits[0].std()).item()


@pytest.mark.parametrize("context", [1, 20, 900])
@torch.no_grad()
def test_a_large_key_bias_and_outlier_channels_cost_little(device, context):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    model = tiny_model("qwen2", device=device, head_dim=64, initializer_range=0.12, rope_parameters=rope)
    ids = random_ids(1000, device=device)
    ordinary = error(model, ids, context)
    for layer in model.model.layers:
        k, q = layer.self_attn.k_proj, layer.self_attn.q_proj
        k.bias.view(-1, 2, 32)[:, :, 30:] = torch.tensor(
            [[200.0, -100], [50, 150]]
        )  # on slowly turning channels
        k.weight.view(-1, 2, 32, 64)[:, :, [3, 11, 20]] *= 20
        q.weight.view(-1, 2, 32, 64)[:, :, [3, 11, 20]] /= 20
    assert error(model, ids, context) < 1.25 * ordinary < 0.25


def test_it_takes_under_28_percent_of_the_16_bit_bytes(device):
    model, ids = tiny_model(device=device, head_dim=64).bfloat16(), random_ids(6000, device=device)
    plain, packed = (
        flexdkv.prefill(
            flexdkv.patch(model, random_pattern(bins=750), kv_dtype=kv_dtype, compile=False), ids
        ).nbytes
        for kv_dtype in (None, "int4")
    )
    assert 0.25 < packed / plain < 0.28


@pytest.mark.parametrize("left", [1, 2, 63, 64, 65, 299])
@torch.no_grad()
def test_a_crop_of_any_length_gives_the_same_logits_again(device, left):
    model = flexdkv.patch(
        tiny_model(device=device, num_hidden_layers=1), KeepAll(), kv_dtype="int4", compile=False
    )
    ids = random_ids(310, device=device)
    cache = flexdkv.prefill(model, ids[:, :300])
    expected = model(ids[:, 300:], cache=cache).logits
    cache.crop(left - 310)
    assert_close(model(ids[:, left:], cache=cache).logits[:, -10:], expected)
