"""One forward pass over many continuations of a recorded context, none of which sees another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div, pad

from flexdkv.attention.dense import Scoring, soft_cap
from flexdkv.hf.routing import run_decoder
from flexdkv.hf.support import input_device
from flexdkv.learning.attention import gated_attention
from flexdkv.learning.documents import Question
from flexdkv.learning.gates import log_gates
from flexdkv.learning.recording import Recording
from flexdkv.pattern import Pattern

_ROW_STEP = 16  # rows are padded to a multiple of this, so that matrix kernels are reused

# (layer, scaled q [Hkv, G, T, D], k [Hkv, T, D], scoring)
Observer = Callable[[int, Tensor, Tensor, Scoring], None]


@dataclass(frozen=True)
class Outcome:
    losses: Tensor  # [questions], mean cross-entropy over the answer
    correct: Tensor  # [questions], whether greedy decoding would give the whole answer
    kl: Tensor  # mean KL divergence from the dense model over the prose, in nats; 0 without prose
    states: Tensor  # [the questions' rows, width], the input of the output layer


class Branches:
    """Questions, and the document's own next `prose` tokens, all starting at `boundary`."""

    def __init__(
        self, model: Any, recording: Recording, boundary: int, questions: Sequence[Question], prose: int = 0
    ) -> None:
        self.model, self.recording, self.boundary, self.questions = model, recording, boundary, questions
        self.prose = len(recording.ids[boundary : boundary + prose])
        branches = [
            recording.ids[boundary : boundary + prose],
            *(question.ids[:-1] for question in questions),
        ]
        branches.append([0] * (_ROW_STEP - sum(map(len, branches)) % _ROW_STEP))
        sizes = torch.tensor([len(branch) for branch in branches])
        ends, owner = sizes.cumsum(0), torch.repeat_interleave(sizes)
        row = torch.arange(len(owner))
        device = input_device(model)
        self.ids = torch.tensor([token for branch in branches for token in branch], device=device)
        self.positions = (boundary + row - (ends - sizes)[owner]).to(device)
        # LongRoPE picks its frequencies by the largest position, so a padding row takes the recording's.
        self.positions[-1] = len(recording.ids) - 1
        self.visible = ((owner[:, None] == owner) & (row[:, None] >= row)).to(device)
        self.answer_rows = [  # the rows that predict an answer token
            index
            for question, end in zip(questions, ends[1:].tolist(), strict=False)
            for index in range(end - len(question.sources), end)
        ]

    def run(
        self, geometry: Pattern, gates: Tensor, hard: Tensor | None = None, observe: Observer | None = None
    ) -> Outcome:
        """Score the branches under `gates` [layers, KV heads, bins].

        With `hard`, the forward pass uses those bits and the attention weights take the gradient of `gates`.
        """
        # One more entry for tokens that always stay, and one for those past the boundary.
        bins = geometry.token_bins(self.boundary)
        bins = pad(bins, (0, len(self.recording.ids) - self.boundary), value=geometry.bins + 1).to(
            self.ids.device
        )
        soft_bias = _bin_bias(gates, bins.device)
        hard_bias = None if hard is None else _bin_bias(hard, bins.device)

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            layer, shape = module.layer_idx, q.shape
            q, k, v = (q[0] * scoring.scale).unflatten(0, (k.shape[1], -1)), k[0], v[0]
            if observe:
                observe(layer, q, k, scoring)
            if scoring.window:
                return self._slide(layer, q, k, v, scoring).view(shape)
            keys, values = self.recording.context[layer]
            visible = self.visible.to(q.device).repeat(q.shape[1], 1)

            def read(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
                per_token = bias.index_select(1, bins).to(q.device)
                rows = q.flatten(1, 2).contiguous()
                return gated_attention(rows, k, v, visible, per_token, (keys[0], values[0]), scoring.softcap)

            if hard_bias is None:
                return read(q, k, v, soft_bias[layer]).reshape(shape)
            soft = read(q, k, v.detach(), soft_bias[layer])
            return (read(q.detach(), k.detach(), v, hard_bias[layer]) + (soft - soft.detach())).reshape(shape)

        return self._score(run_decoder(self.model, self.ids[None], attend, self.positions[None])[0])

    def drift(self, geometry: Pattern, outcome: Outcome) -> Tensor:
        """The squared distance of the questions' states from the dense model's, relative to their size.

        The mean over all their rows and the mean over the answers' weigh half each. It costs a dense pass.
        """
        if not self.questions:
            return torch.zeros(())
        asked = Branches(self.model, self.recording, self.boundary, self.questions)
        with torch.no_grad():
            dense = asked.run(geometry, torch.ones(geometry.bits.shape)).states.float()
        errors = (outcome.states.float() - dense).square().sum(-1) / dense.square().sum(-1)
        return (errors.mean() + errors[asked.answer_rows].mean()).cpu() / 2

    def _slide(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """A sliding layer is never pruned, so its window joins the ungated keys."""
        assert scoring.window
        first = max(0, self.boundary - scoring.window + 1)
        keys, values = (past[0, :, first : self.boundary] for past in self.recording.context[layer])
        positions = torch.cat([torch.arange(first, self.boundary, device=self.ids.device), self.positions])
        visible = pad(self.visible, (keys.shape[1], 0), value=True)
        visible = visible & (self.positions[:, None] - positions < scoring.window)
        return gated_attention(
            q.flatten(1, 2).contiguous(),
            torch.cat([keys, k], 1),
            torch.cat([values, v], 1),
            visible.to(q.device).repeat(q.shape[1], 1),
            torch.empty(len(k), 0, device=q.device),
            (keys[:, :0], values[:, :0]),
            scoring.softcap,
        )

    def _score(self, hidden: Tensor) -> Outcome:
        logits = output_logits(self.model, hidden[[*range(self.prose), *self.answer_rows]])
        prose, answers = logits.split([self.prose, len(self.answer_rows)])
        kl = logits.new_zeros(())
        if self.prose:
            dense = output_logits(self.model, self.recording.hidden[self.boundary :][: self.prose])
            kl = kl_div(prose.log_softmax(-1), dense.log_softmax(-1), reduction="batchmean", log_target=True)
        sizes = torch.tensor([len(question.sources) for question in self.questions], dtype=torch.long)
        owner, totals = torch.repeat_interleave(sizes), torch.zeros(len(sizes))
        tokens = [token for question in self.questions for token in question.answer]
        targets = torch.tensor(tokens, dtype=torch.long, device=logits.device)
        losses = totals.index_add(0, owner, cross_entropy(answers, targets, reduction="none").cpu()) / sizes
        mistakes = totals.index_add(0, owner, (answers.argmax(-1) != targets).float().cpu())
        asked = sum(len(question.ids) - 1 for question in self.questions)
        return Outcome(losses, mistakes == 0, kl.cpu(), hidden[self.prose :][:asked])


def output_logits(model: Any, hidden: Tensor) -> Tensor:
    """Float32 logits, with the scaling (Cohere, Granite) or cap (Gemma) that follows some output layers."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    logits = model.get_output_embeddings()(hidden).float()
    return soft_cap(
        logits if scale == 1 else logits * scale, getattr(config, "final_logit_softcapping", None)
    )


def _bin_bias(gates: Tensor, device: torch.device) -> Tensor:
    return log_gates(pad(pad(gates.float(), (0, 1), value=1), (0, 1), value=0)).to(device)
