"""StructKV (arXiv 2604.06746): a shortened prefill, and eviction by each layer's own attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from flexdkv.architecture import Architecture
from flexdkv.attention.dense import soft_cap
from flexdkv.methods.seams import LayerPrompt, Preview, Selector

_TRANSITION_WEIGHTS = (0.2, 0.3, 0.5)  # of falling entropy, rising sparsity and rising variance
_DEPTH = 0.6  # the published pivots lie at 0.43, where SmolLM2 has not yet found what a question needs


@dataclass(frozen=True)
class StructKV(Selector):
    """The prompt's last tokens rank the others, so the question must end the prompt."""

    storage: float = 0.1  # the share of tokens that each layer stores
    compute: float = 0.2  # the share of tokens that go on past the pivot
    pivot: int | float | Literal["auto"] | None = (
        _DEPTH  # the last full-length layer, or its share of the depth
    )
    window: int = 8  # the last tokens: their attention ranks the others, and they always stay
    decay: float = 0.9  # of earlier layers' weight in a token's centrality
    smoothing: int = 7  # scores are averaged over this many neighbours
    per_head: bool = False  # a stored set for each KV head, not one for the layer
    at_least: int = 256  # tokens that stay whatever the shares, so that a short prompt is left whole
    layers: int = 0  # set by `for_model`

    needs_question = True

    def __post_init__(self) -> None:
        if not 0 < self.storage <= self.compute <= 1:
            raise ValueError(
                f"StructKV needs 0 < storage <= compute <= 1, not {self.storage} and {self.compute}"
            )
        if self.window < 1 or self.smoothing < 1 or self.smoothing % 2 == 0 or not 0 <= self.decay <= 1:
            raise ValueError("StructKV needs window >= 1, an odd smoothing and a decay from 0 to 1")

    @property
    def shortens_prefill(self) -> bool:  # type: ignore[override]
        return self.compute < 1

    def shortens(self, length: int) -> bool:
        return self.shortens_prefill and length > max(self.window, self.at_least)

    def at(self, keep: float) -> "StructKV":
        return replace(self, storage=keep, compute=max(self.compute, keep))

    def for_model(self, architecture: Architecture, heads: range) -> "StructKV":
        layers = architecture.layers
        if len(heads) != architecture.kv_heads:
            raise ValueError("StructKV ranks tokens by all heads together, so it cannot run tensor parallel")
        if self.shortens_prefill and any(architecture.windows):
            raise ValueError("sliding layers need their whole window: use StructKV(compute=1) on this model")
        pivot = _DEPTH if self.pivot is None else self.pivot
        if not isinstance(pivot, int) and layers < 4 and self.shortens_prefill:
            raise ValueError("StructKV needs an explicit pivot on a model of under 4 layers")
        if isinstance(pivot, float) and 0 < pivot < 1:
            pivot = math.floor(pivot * layers)
        if pivot != "auto" and not (isinstance(pivot, int) and 0 <= pivot < layers):
            raise ValueError(
                f"pivot must be 'auto', a share between 0 and 1 or a layer from 0 to {layers - 1}, not {pivot!r}"
            )
        return replace(self, pivot=pivot, layers=layers)

    def for_prompts(self, lengths: list[int], preview: Preview) -> list[Selector]:
        pivot = self.pivot if isinstance(self.pivot, int) else self.find_pivot(self.layers, [preview])
        return [_Ranking(self, length, pivot) for length in lengths]

    def find_pivot(self, layers: int, previews: Sequence[Preview]) -> int:
        """The lower median, over all the previews' sequences, of the layer after attention sharpens most."""
        statistics: dict[tuple[int, int], list[Tensor]] = {}
        for number, preview in enumerate(previews):

            def visit(sequence: int, prompt: LayerPrompt, number: int = number) -> None:
                scores = saliency(prompt, self.window).sum(0)
                statistics.setdefault((number, sequence), []).append(sharpness(scores))

            preview(visit, 2 * layers // 3)
        pivots = sorted(pivot_from(torch.stack(rows), layers) for rows in statistics.values())
        return pivots[(len(pivots) - 1) // 2]


class _Ranking(Selector):
    """StructKV's state over the layers of one prompt."""

    def __init__(self, method: StructKV, length: int, pivot: int) -> None:
        self.method, self.length, self.pivot = method, length, pivot
        self.centrality = torch.zeros(())

    def keep(self, prompt: LayerPrompt) -> Tensor:
        by_head = saliency(prompt, self.method.window)
        overall = by_head.sum(0, keepdim=True)
        if prompt.layer <= self.pivot:
            self.centrality = self.method.decay * self.centrality.to(overall.device) + overall
        return self._top(by_head if self.method.per_head else overall, self.method.storage)

    def survivors(self, layer: int) -> Tensor | None:
        if layer != self.pivot or not self.method.shortens_prefill:
            return None
        return self._top(self.centrality, self.method.compute)[0].nonzero()[:, 0]

    def _top(self, scores: Tensor, share: float) -> Tensor:
        """Bool like `scores` [sets, n]: the window and the best others, `share` of the original length in all."""
        method = self.method
        count = max(method.window, method.at_least, math.floor(share * self.length + 1e-9))
        chosen = torch.ones_like(scores, dtype=torch.bool)
        if count < scores.shape[1]:
            earlier = avg_pool1d(scores[:, : -method.window], method.smoothing, 1, method.smoothing // 2)
            chosen.scatter_(
                1, earlier.argsort(dim=1, descending=True, stable=True)[:, count - method.window :], False
            )
        return chosen


def saliency(prompt: LayerPrompt, window: int) -> Tensor:
    """[Hkv, T]: the mean attention that the last `window` queries give each token, summed over the group."""
    heads, length, _ = prompt.k.shape
    q = prompt.q[:, -window:].unflatten(0, (heads, -1)).float()  # [Hkv, G, w, D]
    logits = (q.flatten(1, 2) @ prompt.k.float().mT).unflatten(1, q.shape[1:3]) * prompt.scoring.scale
    position = torch.arange(length, device=q.device)
    distance = position[-window:, None] - position
    hidden = (distance < 0) | (distance >= (prompt.scoring.window or length))
    return soft_cap(logits, prompt.scoring.softcap).masked_fill(hidden, -torch.inf).softmax(-1).mean(2).sum(1)


def sharpness(scores: Tensor) -> Tensor:
    """Negative entropy, the mass of the top tenth, and variance, of a layer's saliency as a distribution."""
    p = scores / scores.sum()
    return torch.stack(
        [torch.xlogy(p, p).sum(), p.topk(math.ceil(len(p) / 10)).values.sum(), p.var(correction=0)]
    ).cpu()


def pivot_from(statistics: Tensor, layers: int) -> int:
    """From `sharpness` of the first layers, [at least 2 * layers // 3, 3]. Only the middle third is searched."""
    first, last = max(2, layers // 3), 2 * layers // 3
    change = statistics[first - 2 : last].diff(dim=0)  # row i: the change into layer first - 1 + i
    spread = change.amax(0) - change.amin(0)
    scaled = torch.where(spread > 0, (change - change.amin(0)) / spread, 0)
    return first + int((scaled @ torch.tensor(_TRANSITION_WEIGHTS)).argmax())
