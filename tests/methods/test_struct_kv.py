import pytest
import torch
from pages import stored
from reference import assert_close, dense_attention
from tiny import random_ids, tiny_model

import flexdkv
from flexdkv import StructKV
from flexdkv.architecture import Architecture
from flexdkv.attention.dense import causal_attention
from flexdkv.hf.routing import run_decoder
from flexdkv.learning.pivot import calibrate_pivot
from flexdkv.methods.seams import LayerPrompt
from flexdkv.methods.struct import pivot_from, saliency

LAYERS, LENGTH, WINDOW = 6, 200, 8


def top(scores, candidates, count):
    """The window, and the best of the other candidates; the lower position wins a tie."""
    others = sorted((j for j in candidates if j < LENGTH - WINDOW), key=lambda j: (-scores[j], j))
    return sorted(others[: count - WINDOW]) + list(range(LENGTH - WINDOW, LENGTH))


@torch.no_grad()
def full_length_reference(model, ids, pivot, decay, compute, storage):
    """The specification with masks: logits of the prompt's last token and of those after it."""
    saliencies, skeleton = [], list(range(LENGTH))

    def attend(module, q, k, v, scoring):
        nonlocal skeleton
        allowed = torch.eye(ids.shape[1], dtype=torch.bool)
        allowed[:, skeleton] = allowed[:, LENGTH:] = True
        allowed = allowed.tril().expand(2, -1, -1).clone()
        weights = dense_attention(
            q[0], k[0], torch.eye(ids.shape[1]).expand(2, -1, -1), allowed, scoring.scale
        )
        saliencies.append(weights[:, LENGTH - WINDOW : LENGTH, :LENGTH].mean(1).sum(0))
        allowed[:, LENGTH:, :LENGTH] = False
        allowed[:, LENGTH:, top(saliencies[-1], skeleton, int(storage * LENGTH))] = True
        if module.layer_idx == pivot:
            centrality = sum(decay ** (pivot - layer) * own for layer, own in enumerate(saliencies))
            skeleton = top(centrality, skeleton, int(compute * LENGTH))
        return dense_attention(q[0], k[0], v[0], allowed, scoring.scale).float()[None]

    return model.lm_head(run_decoder(model, ids, attend))[0, LENGTH - 1 :]


@pytest.mark.parametrize(
    ("pivot", "decay", "compute", "storage"),
    [
        (2, 0.9, 0.2, 0.1),
        (0, 0.9, 0.5, 0.5),
        (3, 0.0, 0.25, 0.1),
        (2, 0.9, 1, 0.1),
        (5, 0.9, 0.5, 0.25),
        (1, 0.9, 1, 1),
    ],
)
@pytest.mark.parametrize("chunk", [16384, 32])
def test_the_shortened_pass_equals_a_masked_full_length_one(
    pivot, decay, compute, storage, chunk, monkeypatch
):
    monkeypatch.setattr("flexdkv.engine.prefill._LEAST_CHUNK", 1)
    monkeypatch.setattr("flexdkv.engine.prefill.CHUNK_TOKENS", chunk)
    model, ids = tiny_model(num_hidden_layers=LAYERS, initializer_range=0.1), random_ids(LENGTH + 5)
    expected = full_length_reference(model, ids, pivot, decay, compute, storage)
    flexdkv.patch(
        model, StructKV(storage, compute, pivot, decay=decay, smoothing=1, at_least=0), compile=False
    )
    with torch.no_grad():
        prompt = model(ids[:, :LENGTH], logits_to_keep=1)
        counts = stored(prompt.cache).sum(2).tolist()
        assert_close(
            torch.cat([prompt.logits, model(ids[:, LENGTH:], cache=prompt.cache).logits], 1)[0], expected
        )
    assert counts == [[int(storage * LENGTH)] * 2] * LAYERS


def test_saliency_is_the_eager_weights_of_the_last_queries():
    model, ids, found = tiny_model(), random_ids(50), []
    model.set_attn_implementation("eager")

    def attend(module, q, k, v, scoring):
        found.append(saliency(LayerPrompt(0, q[0], k[0], v[0], scoring), WINDOW).sum(0))
        return causal_attention(q, k, v, scoring)

    run_decoder(model, ids, attend)
    for own, weights in zip(found, model(ids, output_attentions=True).attentions, strict=True):
        torch.testing.assert_close(own, weights[0, :, -WINDOW:].mean(1).sum(0))
        assert own.sum().item() == pytest.approx(4)


@pytest.mark.parametrize(("jump", "pivot"), [(9, 10), (14, 15), (19, 20), (3, 10), (25, 10)])
def test_the_pivot_follows_a_jump_inside_the_middle_third(jump, pivot):
    assert pivot_from((torch.arange(30.0)[:, None] >= jump).float().expand(-1, 3), 30) == pivot


def test_auto_equals_a_run_with_its_pivot_fixed():
    model, ids = tiny_model(num_hidden_layers=9), random_ids(LENGTH)
    calibrated = calibrate_pivot(model, [ids], StructKV(at_least=0))
    logits = {
        pivot: flexdkv.patch(model, StructKV(pivot=pivot, at_least=0), compile=False)(
            ids, logits_to_keep=1
        ).logits
        for pivot in ("auto", 3, 4, 5, 6)
    }
    assert [pivot for pivot in (3, 4, 5, 6) if torch.equal(logits[pivot], logits["auto"])] == [
        calibrated.pivot
    ]


def test_per_head_sets_differ_and_smoothing_keeps_the_size():
    model = flexdkv.patch(tiny_model(), StructKV(0.2, 1, per_head=True, at_least=0), compile=False)
    cache = flexdkv.prefill(model, random_ids(LENGTH))
    assert stored(cache)[0].sum(1).tolist() == [40, 40]
    shared = flexdkv.prefill(
        flexdkv.patch(model, StructKV(0.2, 1, at_least=0), compile=False), random_ids(LENGTH)
    )
    assert not torch.equal(stored(cache), stored(shared))


def test_refusals():
    with pytest.raises(ValueError, match="storage <= compute"):
        StructKV(storage=0.5, compute=0.2)
    with pytest.raises(ValueError, match="explicit pivot"):
        flexdkv.patch(tiny_model(), StructKV())
    with pytest.raises(ValueError, match="compute=1"):
        flexdkv.patch(tiny_model("gemma2"), StructKV(pivot=0))
    model, ids = flexdkv.patch(tiny_model(), StructKV(pivot=0), compile=False), random_ids(300)
    for request in ({}, {"labels": ids, "logits_to_keep": 1}):
        with pytest.raises(ValueError, match="logits_to_keep=1"):
            model(ids, **request)
    assert model(ids[:, :256]).logits.shape[1] == 256
    assert model(ids, use_cache=False).logits.shape[1] == 300


@pytest.mark.parametrize(("pivot", "layer"), [(StructKV().pivot, 18), (None, 18), (0.43, 12), (12, 12)])
def test_a_pivot_is_a_layer_or_a_share_of_the_depth(pivot, layer):
    assert (
        StructKV(pivot=pivot).for_model(Architecture("llama", 9, 3, 64, (None,) * 30), range(3)).pivot
        == layer
    )
