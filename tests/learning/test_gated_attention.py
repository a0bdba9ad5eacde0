"""Both attention paths give the values and gradients of plain, masked attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from flexdkv.learning import attention
from flexdkv.learning.attention import flex_gated_attention, gated_attention
from flexdkv.learning.gates import log_gates


def reference(q, k, v, visible, bias, context, cap):
    logits = q @ torch.cat([context[0], k], 1).mT
    if cap:
        logits = cap * torch.tanh(logits / cap)
    factors = torch.cat([bias.exp()[:, None].expand(-1, q.shape[1], -1), visible.expand(len(q), -1, -1)], -1)
    weights = logits.softmax(-1) * factors
    return weights / weights.sum(-1, keepdim=True) @ torch.cat([context[1], v], 1)


def values_and_gradients(attend, heads, rows, own, length, cap, device, dtype=torch.float32):
    torch.manual_seed(0)
    q, d_out = torch.randn(2, heads, rows, 16) / 2
    (k, v), context = torch.randn(2, heads, own, 16), torch.randn(2, heads, length, 16).to(device, dtype)
    gates = (torch.rand(heads, length) * 2 - 0.7).clamp(0, 1).index_fill(1, torch.arange(min(1, length)), 1)
    visible = (torch.rand(rows, own) < 0.5).index_fill(1, torch.tensor(0), True).to(device)
    leaves = [x.to(device, dtype).requires_grad_() for x in (q, k, v)] + [gates.to(device).requires_grad_()]
    out = attend(*leaves[:3], visible, log_gates(leaves[3]), tuple(context), cap)
    gradients = torch.autograd.grad(out, leaves, d_out.to(out), materialize_grads=True)
    return [x.float().cpu() for x in (out, *gradients)]


@given(
    heads=st.integers(1, 3),
    rows=st.sampled_from([1, 7, 192, 193]),
    own=st.sampled_from([1, 16]),
    length=st.sampled_from([0, 5, 255, 700]),
    cap=st.sampled_from([None, 2.0]),
)
def test_gated_attention_equals_the_reference(device, heads, rows, own, length, cap):
    case = (heads, rows, own, length, cap)
    expected = values_and_gradients(reference, *case, "cpu")
    assert_close(values_and_gradients(gated_attention, *case, device), expected, atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize("case", [(2, 513, 9, 130, None), (2, 20, 9, 130, 2.0), (2, 20, 9, 0, None)])
def test_the_flex_path_equals_the_cpu_path(device, case, monkeypatch):
    if (
        device == "cpu"
    ):  # torch refuses CPU gradients for its compiled kernel's sake; the unfused form has them
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
        traced = torch.compile(attention._read_context, backend="aot_eager", dynamic=False, fullgraph=True)
        monkeypatch.setattr(attention, "_read_context", traced)
    expected = values_and_gradients(gated_attention, *case, "cpu")
    assert_close(values_and_gradients(flex_gated_attention, *case, device), expected, atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(device, dtype):
    case = (2, 40, 16, 300, None)
    exact = values_and_gradients(reference, *case, "cpu")
    for actual, expected in zip(
        values_and_gradients(gated_attention, *case, device, dtype), exact, strict=True
    ):
        assert (actual - expected).norm() < 0.03 * expected.norm()
