"""The passes over a turn that is pruned: each layer is stored as soon as its attention is done."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flexdkv.attention.dense import Scoring, causal_attention
from flexdkv.cache.archive import Archive
from flexdkv.cache.batch import Batch
from flexdkv.cache.turn import TurnWriter
from flexdkv.engine.archives import DecodedArchives
from flexdkv.engine.chunking import StopPass, run_in_chunks
from flexdkv.engine.eviction import held_by
from flexdkv.engine.extend import attend_to_pages
from flexdkv.engine.settings import Settings
from flexdkv.engine.tokens import Decoder, Tokens, along_tokens
from flexdkv.methods.seams import Codec, Encoder, LayerPrompt, Selector, Strip

CHUNK_TOKENS = 16384  # over the whole batch
_LEAST_CHUNK = 128
_SHORT_PROMPT = 2048  # tokens over the whole batch, whose dense keys and values can all be held at once


class DensePass:
    """Dense causal attention on each sequence's real tokens."""

    def __init__(self, real: np.ndarray, decoder: Decoder | None, chunk: int | None = None) -> None:
        self.decoder, self.chunk = decoder, chunk or max(CHUNK_TOKENS // len(real), _LEAST_CHUNK)
        self._chunks_were_asked_for = chunk is not None  # so hooks would see chunks without flexdkv too
        self._set_real(torch.from_numpy(real))

    def run_layer(
        self, layer: Any, forward: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        is_long = hidden.shape[1] > self.chunk and not torch.is_grad_enabled()
        if is_long and self.decoder and self.decoder.may_split(despite_observers=self._chunks_were_asked_for):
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
        settings: Settings,
        batch: Batch,
        real: np.ndarray,
        selectors: list[Selector],
        decoder: Decoder | None = None,
        chunk: int | None = None,
    ) -> None:
        super().__init__(real, decoder, chunk)
        self.settings, self.selectors, self.writer = settings, selectors, TurnWriter(batch, real)
        self._encoders = (
            [settings.codec.encoder() for _ in selectors] if settings.codec and not batch.columns else []
        )
        self._offsets = (
            self.real.cumsum(1) - 1
        ).int()  # [B, n]: each token's place among the turn's real ones
        self._survivors: Tensor | None = None  # [B, n]: the prompt's columns still in the pass
        self._writes: list[Callable[[], None]] = []
        # Between layers, whose weights empty the CPU's caches, the same small steps take several times as long.
        self._writes_at_the_end = not batch.columns and real.size <= _SHORT_PROMPT

    def run_layer(
        self, layer: Any, forward: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        if (survivors := self._survivors) is not None:
            kwargs = along_tokens(kwargs, lambda x, dim: _take(x, survivors, dim))
        hidden = super().run_layer(layer, forward, hidden, kwargs)
        chosen = [selector.survivors(layer.self_attn.layer_idx) for selector in self.selectors]
        if (
            any(x is not None for x in chosen)
            and self.decoder
            and self.decoder.may_split(despite_observers=True)
        ):
            return self._shorten(hidden, chosen)
        return hidden

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        out = super().attend(module, q, k, v, scoring)
        self.store(module.layer_idx, q, k, v, scoring)
        return out

    @torch.no_grad()
    def store(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> None:
        """Select a layer's tokens, and write them to pages. k and v may have batch 1, to serve every sequence."""
        batch = len(self.real), -1, -1, -1
        prompts = self.prompts(layer, q.expand(batch), k.expand(batch), v.expand(batch), scoring)
        keep = torch.zeros(len(self.real), *k.shape[1:3], dtype=torch.bool, device="cpu")
        for sequence, prompt in prompts.items():
            keep[sequence][:, self.columns[sequence]] = self._select(sequence, prompt)
        if not self.writer.batch.columns:
            constants = [self._fit(index, prompt, keep[index]) for index, prompt in prompts.items()]
            self._writes.append(partial(self.writer.add_layer, layer, constants, k))
        self._writes.append(partial(self.writer.write, layer, k, v, keep.numpy(), self._offsets.numpy()))
        if not self._writes_at_the_end:
            self._write()

    @torch.no_grad()
    def _write(self) -> None:
        while self._writes:
            self._writes.pop(0)()

    def finish(self) -> Batch:
        """The new batch, with the archives that a codec that spans layers has only now."""
        self._write()
        return self.writer.finish([encoder.finish() for encoder in self._encoders])

    def _select(self, sequence: int, prompt: LayerPrompt) -> Tensor:
        chosen, length = self.selectors[sequence].keep(prompt).cpu(), prompt.k.shape[1]
        if chosen.dtype != torch.bool or chosen.shape not in ((1, length), prompt.k.shape[:2]):
            raise ValueError(
                f"a selector's keep must return bool [KV heads or 1, {length}], not {chosen.dtype} {list(chosen.shape)}"
            )
        if prompt.scoring.window is not None:  # the writer keeps only the window's pages
            return torch.ones_like(chosen)
        if not self._encoders:
            return chosen
        return _code(
            self._encoders[sequence], prompt, chosen, self._offsets[sequence, self.columns[sequence]]
        )

    def _fit(self, sequence: int, prompt: LayerPrompt, keep: Tensor) -> Tensor:
        """The page format's constants."""
        if self.settings.sample is None:
            return prompt.k.new_empty(len(prompt.k), 0)
        own = self.columns[sequence]
        return self.settings.format.fit(
            self.settings.sample.statistics(prompt, keep[:, own], self._offsets[sequence, own])
        )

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
        self._offsets = self._offsets.gather(1, padded)
        return _take(hidden, padded, -2)


class LaterTurn(Prefill):
    """A turn long enough to prune. It reads the pages and all of itself, and then only its kept tokens stay."""

    def __init__(
        self,
        settings: Settings,
        codec: Codec | None,
        batch: Batch,
        tokens: Tokens,
        decoder: Decoder,
        chunk: int | None,
    ) -> None:
        selectors = [settings.selector.for_turn(held) for held in held_by(batch, tokens.real, is_turn=True)]
        super().__init__(settings, batch, tokens.real, selectors, decoder, chunk)
        self.positions = tokens.positions(batch.lengths)
        self._archives = DecodedArchives(settings, codec, batch, picking=False)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        layer = module.layer_idx
        paged = self.writer.with_room(layer)._replace(decoded=self._archives.decode(layer))
        out = attend_to_pages(self.settings, paged, self.positions, q, k, v, scoring)
        del paged  # so that a GPU's pool can shrink
        self.store(layer, q, k, v, scoring)
        return out


def preview(
    decoder: Decoder,
    tokens: Tokens,
    positions: Tensor,
    visit: Callable[[int, LayerPrompt], None],
    layers: int,
) -> None:
    """Run the prompt densely through the first layers, and show `visit` each sequence in each."""

    class Looking(DensePass):
        def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            for sequence, prompt in self.prompts(module.layer_idx, q, k, v, scoring).items():
                visit(sequence, prompt)
            if module.layer_idx + 1 >= layers:
                raise StopPass
            return super().attend(module, q, k, v, scoring)

    with torch.no_grad(), contextlib.suppress(StopPass):
        decoder.run(tokens.inputs, tokens.position_ids, positions, Looking(tokens.real, decoder).run_layer)


def _code(encoder: Encoder, prompt: LayerPrompt, keep: Tensor, positions: Tensor) -> Tensor:
    """Offer a codec the kept tokens, a strip for each row of `keep`, and return those that stay in pages."""
    keep = keep.clone()
    queries = prompt.q.unflatten(0, (len(prompt.k), -1))
    for kept, q, k, v in zip(keep, *(x.chunk(len(keep)) for x in (queries, prompt.k, prompt.v)), strict=True):
        tokens = kept.nonzero()[:, 0]
        coded = encoder.codec.coded_span(Archive(len(k)), len(tokens), k.shape[-1])
        scaled = q * prompt.scoring.scale
        encoder.add(Strip(prompt.layer, k[:, tokens], v[:, tokens], positions[tokens], coded, scaled))
        kept[tokens[coded]] = False
    return keep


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
