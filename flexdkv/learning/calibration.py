"""Ranks distances without training, and measures what the ranking and each page format lose."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from flexdkv.attention.dense import Scoring
from flexdkv.cache.quantize import FORMATS, Format
from flexdkv.hf.setup import format_sample
from flexdkv.learning.branches import Branches, output_logits
from flexdkv.learning.documents import Document, Writer
from flexdkv.learning.recording import Recording, record
from flexdkv.learning.stories import EVENTS, stories
from flexdkv.methods.distance import reaching
from flexdkv.methods.seams import LayerPrompt
from flexdkv.pattern import Pattern
from flexdkv.pattern.quality import MEASURED_FORMATS, Quality

RECIPE = 1  # raise it when a change here makes stored calibrations stale
SINK, RECENT = 16, 128
SHARES = (0.15, 0.3, 0.5, 0.7)  # of the tokens, at which eviction is measured
_FACTS, _PASSES, _HELD_OUT = 48, 6, 12  # most facts in the document; backward passes; questions of the check
_QUESTIONS = 7  # in one pass
_CUT_STEP = 24  # tokens between the passes' boundaries
STEPS = 1 + _PASSES + 2 + len(SHARES) + len(MEASURED_FORMATS)


class Calibration:
    """One prefill of prose with planted facts. Some of them teach the scores, and the others check them."""

    def __init__(
        self, model: Any, tokenizer: Any, length: int, text: str | None, advance: Callable[[], object]
    ) -> None:
        self.model, self.writer, self.advance, self.rng = model, Writer(tokenizer), advance, random.Random(0)
        facts = min(_FACTS, length // 64)
        self.document: Document = self.writer.document(
            text or stories(8 * length, self.rng), length, facts, EVENTS, self.rng, clear_end=RECENT
        )
        if max(self.document.ids) >= model.get_input_embeddings().num_embeddings:
            raise ValueError("the tokenizer has tokens that the model lacks: pass the model's own tokenizer")
        self.held_out = self.document.facts[1 :: max(2, facts // _HELD_OUT)]
        self.recording = record(model, self.document.ids)
        advance()

    def scored(self, blank: Pattern) -> Pattern:
        """A bin's score is how far a bias on its attention logits moves the states that give the answers."""
        facts = [fact for fact in self.document.facts if fact not in self.held_out]
        total, has_gradient = torch.zeros(blank.bits.shape), True
        for step in range(_PASSES):
            cut = len(self.document.ids) - step * _CUT_STEP
            chosen = [fact for fact in facts[step % len(facts) :: _PASSES] if fact.value_tokens.stop <= cut]
            questions = [
                self.writer.ask(fact, index % 2 == 0) for index, fact in enumerate(chosen[:_QUESTIONS])
            ]
            questions += filter(None, [self.writer.copy(self.document, SINK, cut - RECENT, self.rng)])
            branches = Branches(self.model, self.recording, cut, questions)
            found = _gradient(branches, blank) if has_gradient else None
            if found is None:
                found, has_gradient = _attention(branches, blank), False
            total += found / found.sum().clamp(min=1e-30)
            self.advance()
        info = blank.info | {"scored_by": "gradient" if has_gradient else "attention"}
        return replace(blank, scores=_smoothed(total), info=info)

    @torch.no_grad()
    def checked(self, pattern: Pattern) -> Pattern:
        """`pattern` with its quality table. This rounds the recording, so it comes last."""
        length = len(self.document.ids)
        questions = [self.writer.ask(fact, index % 2 == 0) for index, fact in enumerate(self.held_out)]
        branches, ranked = Branches(self.model, self.recording, length, questions), reaching(pattern, length)
        empty, dense = replace(ranked, bits=torch.zeros_like(ranked.bits)), ranked.at(1)

        def answers(kept: Pattern) -> Tensor:
            states = branches.run(kept, kept.bits).states[branches.answer_rows]
            self.advance()
            return output_logits(self.model, states).log_softmax(-1)

        def divergence(kept: Pattern) -> float:
            return float(kl_div(answers(kept), reference, reduction="batchmean", log_target=True))

        reference = answers(dense)
        if not reference.isfinite().all():
            raise ValueError("the calibration overflowed: load the model in bfloat16 or float32")
        worst, least = max(divergence(empty), 1e-6), empty.kept_share(length)
        evicting = {least: worst} | {x: divergence(ranked.at(x, length)) for x in SHARES if x > least}
        rounding = {}
        for name in MEASURED_FORMATS:
            _round(self.model, self.recording, FORMATS[name])
            rounding[name] = round(divergence(dense) / worst, 5)
        losses = [round(kl / worst, 5) for kl in evicting.values()]
        quality = Quality([*evicting, 1], [*losses, 0], rounding, len(questions))
        return replace(pattern, info=pattern.info | {"quality": asdict(quality)})


def _gradient(branches: Branches, blank: Pattern) -> Tensor | None:
    """Of a random projection of the states, which unlike a loss does not vanish where the model is sure."""
    gates = torch.ones(blank.bits.shape, requires_grad=True)
    try:
        states = branches.run(blank, gates).states[branches.answer_rows].float()
        direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(branches.boundary))
        moved = states / states.detach().norm(dim=-1, keepdim=True) * direction.to(states.device)
        (gradient,) = torch.autograd.grad(moved.sum(), gates)
    except RuntimeError:  # some quantised layers have no backward pass, and offloaded ones no room for it
        return None
    return gradient.abs() if gradient.isfinite().all() else None


@torch.no_grad()
def _attention(branches: Branches, blank: Pattern) -> Tensor:
    """The weight that the answers give each bin: a cruder score, which needs no backward pass."""
    mass, bins = torch.zeros(*blank.bits.shape[:2], blank.bins + 1), blank.token_bins(branches.boundary)

    def observe(layer: int, q: Tensor, k: Tensor, scoring: Scoring) -> None:
        keys = branches.recording.context[layer][0][0, :, : branches.boundary]
        logits = (q[:, :, branches.answer_rows].flatten(1, 2) @ keys.mT).float()
        weights = scoring._replace(scale=1.0).logits(logits).softmax(-1)
        mass[layer].index_add_(1, bins, weights.sum(1).nan_to_num(0).cpu())

    branches.run(blank, torch.ones(blank.bits.shape), observe=observe)
    return mass[..., :-1]


def _smoothed(scores: Tensor) -> Tensor:
    """Each bin's mean with its neighbours, of which far bins take more: a few facts stand for all distances."""
    index = torch.arange(scores.shape[-1])
    near = ((index[:, None] - index).abs() <= 1 + index[:, None] // 2).float()
    return scores @ (near / near.sum(1, keepdim=True)).T


def _round(model: Any, recording: Recording, format: Format) -> None:
    """Replace the recorded keys and values with what this format's pages would stand for."""
    sample, positions = format_sample(model, format), torch.arange(len(recording.ids))
    scoring = Scoring(1.0, getattr(model.config.get_text_config(), "attn_logit_softcapping", None))
    for layer, (keys, values) in enumerate(recording.context):
        k, v = keys[0], values[0]
        prompt, kept = LayerPrompt(layer, k, k, v, scoring), torch.ones(k.shape[:2], dtype=torch.bool)
        constants = format.fit(sample.statistics(prompt, kept, positions))
        stored: Sequence[Tensor] = format.encode(k, v, constants).widened(torch.float32)
        first = int(format.exact(constants) is not None)
        # `restore` undoes the values' centre and scale, so the keys' take their place.
        for own, numbers, fitted in zip((k, v), stored, (constants[:, [0, 1, 0, 1]], constants), strict=True):
            own[:, first:] = format.restore(numbers[:, first:, None], fitted)[:, :, 0]
