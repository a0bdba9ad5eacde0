"""The pass over a turn that is pruned: each layer is packed as soon as its attention is done."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flexdkv.hf.cache import PackedCache
from flexdkv.hf.chunking import CHUNK_TOKENS, run_in_chunks
from flexdkv.hf.coding import code_prompt, note_positions
from flexdkv.hf.decode import attend_to_pool
from flexdkv.hf.engine import Engine
from flexdkv.hf.reading import Reading
from flexdkv.hf.tokens import along_tokens
from flexdkv.methods.seams import LayerPrompt, Selector
from flexdkv.pool.attention import Step
from flexdkv.pool.dense import Scoring, causal_attention
from flexdkv.pool.pack import empty_layout, pack
from flexdkv.pool.storage import BLOCK


class DensePass:
    """Dense causal attention on each sequence's real tokens."""

    def __init__(self, real: Tensor, chunk: int | None = None) -> None:
        self.chunk = chunk or max(CHUNK_TOKENS // len(real), BLOCK)
        self._set_real(real.cpu())

    def run_layer(
        self, layer: Any, forward: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        if hidden.shape[1] > self.chunk and not torch.is_grad_enabled():
            return run_in_chunks(forward, hidden, kwargs, self.attend, self.chunk)
        return forward(hidden, flexdkv_attend=self.attend, **kwargs)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if not self.padded:
            return causal_attention(q, k, v, scoring)
        out = torch.zeros_like(q)  # a mask would cost the fused kernels, and memory by the square
        for sequence, prompt in self.prompts(module.layer_idx, q, k, v, scoring).items():
            attended = causal_attention(prompt.q[None], prompt.k[None], prompt.v[None], scoring)
            out[sequence][:, self.columns[sequence]] = attended[0]
        return out

    def prompts(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> dict[int, LayerPrompt]:
        """Each sequence that has real tokens, by its index."""
        return {
            index: LayerPrompt(layer, q[index][:, own], k[index][:, own], v[index][:, own], scoring)
            for index, own in enumerate(self.columns)
            if self.lengths[index]
        }

    def _set_real(self, real: Tensor) -> None:
        self.real, self.padded = real, not real.all()
        self.lengths: list[int] = real.sum(1).tolist()
        self.columns = [_columns(row) for row in real]


class Prefill(DensePass):
    """The first turn."""

    def __init__(
        self,
        engine: Engine,
        cache: PackedCache,
        real: Tensor,
        selectors: list[Selector],
        chunk: int | None = None,
    ) -> None:
        super().__init__(real, chunk)
        self.engine, self.cache, self.selectors = engine, cache, selectors
        self.before = cache.positions()
        self.after = self.before + np.array(self.lengths)
        self.pruned = False
        self._encoders = [engine.codec.encoder() for _ in selectors] if engine.codec else []
        self._positions = (self.real.cumsum(1) - 1).int()
        self._survivors: Tensor | None = None  # [B, n]: the prompt's columns still in the pass

    def run_layer(
        self, layer: Any, forward: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        if (survivors := self._survivors) is not None:
            kwargs = along_tokens(kwargs, lambda x, dim: _take(x, survivors, dim))
        hidden = super().run_layer(layer, forward, hidden, kwargs)
        chosen = [selector.survivors(layer.self_attn.layer_idx) for selector in self.selectors]
        return hidden if all(indices is None for indices in chosen) else self._shorten(hidden, chosen)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        out = super().attend(module, q, k, v, scoring)
        self.store(module.layer_idx, q, k, v, scoring)
        return out

    @torch.no_grad()
    def store(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> None:
        """Pack a layer. k and v may have batch 1, to serve every sequence."""
        batch = len(self.real), -1, -1, -1
        prompts = self.prompts(layer, q.expand(batch), k.expand(batch), v.expand(batch), scoring)
        keep = self._kept(prompts, k)
        constants = torch.cat([self._fit(prompt) for prompt in prompts.values()])
        self.cache.layouts.append(empty_layout(self.engine.slot_codec, constants, k, scoring.window))
        self._pack(layer, k, v, keep)

    def finish(self) -> None:
        """Hand the layers their archives, which a codec that spans layers has only now."""
        archives = [encoder.finish() for encoder in self._encoders]
        for layer in archives[0] if archives else ():
            self.cache.layouts[layer].archives = [tuple(own[layer]) for own in archives]

    def _kept(self, prompts: dict[int, LayerPrompt], k: Tensor) -> Tensor:
        keep = torch.zeros(len(self.real), *k.shape[1:3], dtype=torch.bool, device=k.device)
        for sequence, prompt in prompts.items():
            keep[sequence][:, self.columns[sequence]] = self._select(sequence, prompt).to(k.device)
        return keep

    def _select(self, sequence: int, prompt: LayerPrompt) -> Tensor:
        chosen, length = self.selectors[sequence].keep(prompt), prompt.k.shape[1]
        if chosen.dtype != torch.bool or chosen.shape not in ((1, length), prompt.k.shape[:2]):
            raise ValueError(
                f"a selector's keep must return bool [KV heads or 1, {length}], not {chosen.dtype} {list(chosen.shape)}"
            )
        if prompt.scoring.window is not None:
            return torch.arange(length)[None] >= length - prompt.scoring.window
        return self._code(sequence, prompt, chosen) if self._encoders else chosen

    def _code(self, sequence: int, prompt: LayerPrompt, chosen: Tensor) -> Tensor:
        """Give the codec its share of the chosen tokens, and return the rest."""
        positions = self._positions[sequence]
        if self._survivors is not None:
            positions = positions[self._survivors[sequence]]
        return code_prompt(self._encoders[sequence], prompt, chosen, positions[self.columns[sequence]])

    def _fit(self, prompt: LayerPrompt) -> Tensor:
        k, v = prompt.k, prompt.v
        if self.engine.sample:
            extra_k, extra_v = self.engine.sample[prompt.layer]
            k, v = torch.cat([k, extra_k[0].to(k)], 1), torch.cat([v, extra_v[0].to(v)], 1)
        return self.engine.slot_codec.fit(k, v, prompt.scoring)

    def _pack(self, layer: int, k: Tensor, v: Tensor, keep: Tensor) -> None:
        layout = self.cache.layouts[layer]
        dropped = layout.dropped
        pack(layout, k, v, keep, self.before, self.after, compiled=self.engine.compiles(k.device.type))
        self.pruned |= bool((layout.dropped != dropped).any())

    def _shorten(self, hidden: Tensor, chosen: list[Tensor | None]) -> Tensor:
        """Go on with the chosen tokens only, padded on the left."""
        columns = [row.nonzero()[:, 0] for row in self.real]
        columns = [
            own if indices is None else own[indices.cpu()]
            for own, indices in zip(columns, chosen, strict=True)
        ]
        padded = pad_sequence(columns, batch_first=True, padding_value=-1, padding_side="left")
        self._set_real(padded >= 0)
        padded = padded.clamp(min=0)
        self._survivors = padded if self._survivors is None else self._survivors.gather(1, padded)
        return _take(hidden, padded, -2)


class LaterTurn(Prefill):
    """A turn long enough to prune. It reads the pool and all of itself, and then only its kept tokens stay."""

    def __init__(
        self, engine: Engine, cache: PackedCache, real: Tensor, step: Step, chunk: int | None = None
    ) -> None:
        super().__init__(engine, cache, real, [engine.selector] * len(real), chunk)
        self.step = step

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        layout = self.cache.layouts[module.layer_idx]
        self.pruned |= layout.reserve(self.before, k.shape[2])
        state = Reading(self.engine, None).open(layout, module.layer_idx)
        out = attend_to_pool(self.engine, state, self.step, q, k, v, scoring)
        if scoring.window is None:
            self._pack(
                module.layer_idx, k, v, self._kept(self.prompts(module.layer_idx, q, k, v, scoring), k)
            )
        else:
            self.pruned |= layout.reserve(self.after, BLOCK, tight=True)
        return out

    def _code(self, sequence: int, prompt: LayerPrompt, chosen: Tensor) -> Tensor:
        note_positions(self.cache.layouts[prompt.layer], sequence, chosen, self.before)
        return chosen  # coded before the next pass, with all else that has aged


def _columns(real: Tensor) -> slice | Tensor:
    """Where a sequence's real tokens are; a slice if it can be, so that taking them copies nothing."""
    columns = real.nonzero()[:, 0]
    if len(columns) and int(columns[-1] - columns[0]) + 1 == len(columns):
        return slice(int(columns[0]), int(columns[-1]) + 1)
    return columns


def _take(x: Tensor, columns: Tensor, dim: int) -> Tensor:
    """Each sequence's own columns [B, n] of x, whose token dimension `dim` is -1 or -2."""
    index = (columns if dim == -1 else columns[..., None]).to(x.device)
    return x.take_along_dim(index.view(*[1] * (x.ndim - index.ndim), *index.shape), dim)
