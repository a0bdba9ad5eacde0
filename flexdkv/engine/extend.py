"""The pass that appends tokens to the pages: one decoded token, a draft or a question."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from flexdkv import devices
from flexdkv.attention.dense import Scoring
from flexdkv.attention.paged import attend
from flexdkv.cache.batch import Batch
from flexdkv.cache.metadata import Metadata, PagedLayer, per_sequence
from flexdkv.engine.archives import DecodedArchives
from flexdkv.engine.compile import run_compiled
from flexdkv.engine.linear import RowProducts
from flexdkv.engine.replay import GraphCall, Recording, Recordings
from flexdkv.engine.settings import Settings
from flexdkv.engine.tokens import along_tokens
from flexdkv.methods.seams import Codec
from flexdkv.torch_private import Unsupported

# Tokens. From here on, torch's fused CPU kernel outruns split-K attention by more than a copy of the pages costs.
_LONG_CPU_TURN = 16


class Extend:
    def __init__(
        self,
        settings: Settings,
        codec: Codec | None,
        batch: Batch,
        metadata: Sequence[Metadata],
        positions: Tensor,
        recordings: Recordings | None = None,
    ) -> None:
        """`recordings` are by layer, from steps of the same model on the same pages. It adds those that lack."""
        self.settings, self.pool, self.metadata, self.recordings = settings, batch.pool, metadata, recordings
        self.positions = per_sequence(positions, 1)
        # A reader picks for one query, so several new tokens read everything.
        self.archives = DecodedArchives(settings, codec, batch, picking=positions.shape[1] == 1)

    def run_layer(
        self, layer: Any, forward: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any]
    ) -> Tensor:
        index = layer.self_attn.layer_idx
        recording = self.recordings.get(index) if self.recordings else None
        if recording and (replayed := recording.replay(self._inputs(hidden, kwargs))):
            return replayed[0]
        paged = PagedLayer(
            self.pool.format, self.pool.layers[index], self.metadata[index], self.archives.decode(index)
        )
        result = self._decode_as_one_graph(layer, forward, paged, hidden, kwargs)
        if result is None:
            result = _with_attention(
                forward, partial(attend_to_pages, self.settings, paged, self.positions), hidden, kwargs
            )
        self.archives.observe(index, result[1])
        return result[0]

    def _inputs(self, hidden: Tensor, kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that are new at each step."""
        given = (x for value in kwargs.values() for x in (value if isinstance(value, tuple) else (value,)))
        return [hidden, self.positions, *(x for x in given if isinstance(x, Tensor))]

    def _decode_as_one_graph(
        self,
        layer: Any,
        forward: Callable[..., Tensor],
        paged: PagedLayer,
        hidden: Tensor,
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, Tensor] | None:
        """Where that pays and is possible. Longer inputs are bound by their matrix products."""
        settings = self.settings
        if hidden.shape[1] > 1 or not (
            settings.whole_layers and settings.compiles(hidden.device, hidden.dtype)
        ):
            return None
        if len(hidden) > 1:
            along_tokens(kwargs, lambda x, _: per_sequence(x))
            per_sequence(hidden)
        calls: list[GraphCall] = []
        try:
            result = run_compiled(
                run_paged_layer, hidden.device, forward, paged, self.positions, hidden, kwargs, calls=calls
            )
        except Unsupported as error:  # raised while tracing, so nothing has run
            settings.whole_layers = False
            warnings.warn(
                f"torch.compile cannot trace {type(layer).__name__} ({str(error).splitlines()[0]}), so flexdkv "
                "compiles only its attention. Results are the same, but decoding is slower.",
                stacklevel=2,
            )
            return None
        if self.recordings is not None and paged.decoded is None and len(calls) == 1:
            self.recordings[layer.self_attn.layer_idx] = Recording(
                calls[0], self._inputs(hidden, kwargs), result[:1]
            )
        return result


def run_paged_layer(
    forward: Callable[..., Tensor],
    paged: PagedLayer,
    positions: Tensor,
    hidden: Tensor,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """One decoder layer. Its weights and pages are arguments, so one graph serves every layer."""
    with RowProducts():
        return _with_attention(forward, partial(attend, paged, positions), hidden, kwargs)


def attend_to_pages(
    settings: Settings,
    paged: PagedLayer,
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
) -> Tensor:
    """`attend` as a graph of its own, which serves any number of tokens."""
    paged.format.check_dtype(paged.pages, k.dtype)
    positions = per_sequence(positions.to(q.device), 1)
    is_long_on_cpu = devices.card_of(q.device) is None and q.shape[2] >= _LONG_CPU_TURN
    if is_long_on_cpu or not settings.compiles(q.device, q.dtype):
        return attend(paged, positions, q, k, v, scoring)
    # One memory layout for every model and length.
    q, k, v = (per_sequence(x.transpose(1, 2).contiguous(), 1) for x in (q, k, v))
    return run_compiled(_attend_token_major, q.device, paged, positions, q, k, v, scoring)


def _attend_token_major(
    paged: PagedLayer, positions: Tensor, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> Tensor:
    return attend(paged, positions, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scoring)


def _with_attention(
    forward: Callable[..., Tensor], attention: Callable[..., Tensor], hidden: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """A layer's output, and its queries for a codec's reader."""
    queries = []

    def noting(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        queries.append(q)
        return attention(q, k, v, scoring)

    return forward(hidden, flexdkv_attend=noting, **kwargs), queries[0]
