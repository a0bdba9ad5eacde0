"""Branches on a recorded context equal separate passes of the whole model under the rule's mask."""

from dataclasses import replace

import pytest
import torch
from tiny import random_ids, random_pattern, tiny_model
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from flexdkv.hf.routing import run_decoder
from flexdkv.learning.branches import Branches, output_logits
from flexdkv.learning.documents import Question
from flexdkv.learning.recording import Recordings, record
from flexdkv.learning.retrieval import Sighting, retrieval_profile, run_dense

BOUNDARY, PROSE = 61, 9
DOCUMENT = random_ids(80)[0].tolist()
QUESTIONS = [Question([5, 6, 7, 8, 9], [20, 21]), Question(list(range(30, 50)), [33, 34, 35])]
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.5},
}


def whole_pass(model, *how):
    return output_logits(model, whole_pass_states(model, *how)).cpu()


def whole_pass_states(model, ids, pattern, gates, hard=None, weights_seen=None):
    """States from one pass over context and branch, with the gates as factors on the attention weights."""

    def attend(module, q, k, v, scoring):
        group, position = q.shape[1] // k.shape[1], torch.arange(q.shape[2], device=q.device)
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        logits = q @ k.mT * scoring.scale
        if scoring.softcap:
            logits = scoring.softcap * torch.tanh(logits / scoring.softcap)
        distance = position[:, None] - position
        dense = logits.masked_fill(
            (distance < 0) | (distance >= (scoring.window or 10**6)), -torch.inf
        ).softmax(-1)

        def under(per_bin):
            factor = torch.ones(len(per_bin), len(position), len(position))
            for token in range(pattern.sink, 0 if scoring.window else BOUNDARY - pattern.recent):
                factor[:, BOUNDARY:, token] = per_bin[
                    :, (BOUNDARY - 1 - token - pattern.recent) // pattern.block, None
                ]
            weights = dense * factor.repeat_interleave(group, 0).to(q.device)
            return weights / weights.sum(-1, keepdim=True)

        weights = under(gates[module.layer_idx])
        if hard is not None:
            weights = weights + (under(hard[module.layer_idx]) - weights).detach()
        if weights_seen is not None:
            weights_seen.append(weights[0].cpu())
        return weights @ v

    return run_decoder(model, torch.tensor([ids], device=model.device), attend)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_output_logits_are_the_models_own(family):
    model = tiny_model(family, attn_implementation="eager", **FAMILIES[family])
    expected = model(torch.tensor([DOCUMENT])).logits[0]
    assert_close(output_logits(model, record(model, DOCUMENT).hidden), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("straight_through", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_losses_and_gate_gradients(device, family, straight_through):
    model = tiny_model(family, device=device, **FAMILIES[family]).requires_grad_(False)
    pattern = random_pattern(bins=6)
    gates = (1.1 - pattern.scores).clamp(max=1).requires_grad_()
    hard = pattern.bits if straight_through else None
    outcome = Branches(model, record(model, DOCUMENT), BOUNDARY, QUESTIONS, PROSE).run(pattern, gates, hard)

    losses = []
    for question in QUESTIONS:
        logits = whole_pass(model, DOCUMENT[:BOUNDARY] + question.ids[:-1], pattern, gates, hard)
        losses.append(cross_entropy(logits[-len(question.answer) :], torch.tensor(question.answer)))
    pruned, dense = (
        whole_pass(model, DOCUMENT[: BOUNDARY + PROSE], pattern, *how)[BOUNDARY:].log_softmax(-1)
        for how in ((gates, hard), (torch.ones_like(gates),))
    )
    kl = (dense.exp() * (dense - pruned)).sum(-1).mean()
    assert_close((outcome.losses, outcome.kl), (torch.stack(losses), kl), atol=1e-4, rtol=1e-3)
    actual, expected = (
        torch.autograd.grad(total, gates)[0]
        for total in (outcome.losses.sum() + outcome.kl, sum(losses) + kl)
    )
    assert expected.abs().max() > 1e-3
    assert_close(actual, expected, atol=1e-4, rtol=1e-2)


def test_drift_is_the_relative_error_of_the_questions_states(device):
    model, pattern = tiny_model(device=device).requires_grad_(False), random_pattern(bins=6)
    recording, errors = record(model, DOCUMENT), []
    for question in QUESTIONS:
        pruned, dense = (
            whole_pass_states(model, DOCUMENT[:BOUNDARY] + question.ids[:-1], pattern, gates)[BOUNDARY:].cpu()
            for gates in (pattern.bits.float(), torch.ones(pattern.bits.shape))
        )
        errors.append(((pruned - dense).norm(dim=-1) / dense.norm(dim=-1)) ** 2)
    expected = (torch.cat(errors).mean() + torch.cat([errors[0][-2:], errors[1][-3:]]).mean()) / 2
    assert expected > 1e-3
    for questions, drift in ((QUESTIONS, expected), ([], torch.tensor(0.0))):
        branches = Branches(model, recording, BOUNDARY, questions, PROSE)
        assert_close(
            branches.drift(pattern, branches.run(pattern, pattern.bits)), drift, atol=1e-5, rtol=1e-3
        )


def test_an_early_cut_keeps_the_rotary_frequencies_of_its_recording():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "factor": 128.0,
        "original_max_position_embeddings": 64,
    }
    model = tiny_model(rope_parameters=rope | {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8})
    pattern = random_pattern(bins=6).at(1)
    assert Branches(model, record(model, DOCUMENT), 30, [], 16).run(pattern, pattern.bits).kl < 1e-5


def test_correct_means_that_greedy_decoding_gives_the_answer():
    model, pattern = tiny_model(), random_pattern(bins=6).at(1)
    prompt = torch.tensor([[*DOCUMENT[:BOUNDARY], 5, 6]])
    greedy = model.generate(prompt, max_new_tokens=3, do_sample=False)[0, BOUNDARY:].tolist()
    right = Question(greedy, [20, 21, 22])
    wrong = replace(right, ids=[*greedy[:-1], (greedy[-1] + 1) % 97])
    outcome = Branches(model, record(model, DOCUMENT), BOUNDARY, [wrong, right]).run(pattern, pattern.bits)
    assert outcome.correct.tolist() == [False, True]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_retrieval_scores_count_top_five_hits(device, family):
    model, pattern = tiny_model(family, device=device, **FAMILIES[family]), random_pattern(bins=6)
    questions = [Question(list(range(1, 40)), list(range(start, start + 30))) for start in (10, 31)]
    _, sightings = run_dense(Branches(model, record(model, DOCUMENT), BOUNDARY, questions, PROSE), pattern)
    for question, sighting in zip(questions, sightings, strict=True):
        weights = []
        whole_pass(
            model, DOCUMENT[:BOUNDARY] + question.ids[:-1], pattern, torch.ones(2, 2, 6), None, weights
        )
        top = torch.stack(weights)[:, :, -30:].topk(5).indices
        expected = (top == torch.tensor(question.sources)[:, None]).any(-1).float().mean(-1)
        assert expected.any()
        assert_close(sighting.scores, expected)
    assert [sighting.bin for sighting in sightings] == [4, 1]


def test_the_profile_weighs_sightings_and_fills_gaps():
    one = torch.ones(1, 1)
    sightings = [Sighting(1, one, 3), Sighting(1, 0 * one), Sighting(3, 0.25 * one), Sighting(5, one)]
    assert retrieval_profile(sightings, 5).tolist() == [[[0.75, 0.75, 0.5, 0.25, 0.25]]]
    assert retrieval_profile([], 5) is None


@pytest.mark.parametrize(("room", "prefills"), [(0, 6), (1, 5), (3, 3)])
def test_recordings_are_reused_as_far_as_memory_allows(room, prefills):
    model = tiny_model()
    documents = [random_ids(40, seed=seed)[0].tolist() for seed in range(3)]
    recordings = Recordings(model, room * record(model, documents[0]).nbytes)
    for index in (0, 0, 1, 2, 2, 0, 1, 2):
        assert recordings[documents[index]].ids == documents[index]
    assert recordings.prefills == prefills
