"""What a method may decide. The engine knows these interfaces, and no method by name."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexdkv.architecture import Architecture
from flexdkv.attention.dense import Scoring
from flexdkv.cache.archive import Archive
from flexdkv.cache.sequence import Sequence
from flexdkv.methods.rotation import Rotation

BLOCK = 128  # a codec codes this many tokens at a time


class LayerPrompt(NamedTuple):
    """One sequence's prompt in one layer, without padding, as attention receives it."""

    layer: int
    q: Tensor  # [Hq, T, D]
    k: Tensor  # [Hkv, T, D], rotated
    v: Tensor
    scoring: Scoring


class Prompt(NamedTuple):
    """One sequence's first turn, before any layer has run."""

    length: int
    ids: Tensor | None = None  # without padding; None if the caller gave embeddings
    pin: int | None = None  # as given to `prefill`


class Held(NamedTuple):
    """What one sequence stores before a later pass."""

    storage: str  # the page format's name
    sequence: Sequence
    length: int
    frozen: int  # this many first tokens stay as they are
    coming: int  # tokens of the pass
    is_turn: bool


# (visit, n): runs the prompt densely through the first n layers, and shows `visit` each sequence in each.
Preview = Callable[[Callable[[int, LayerPrompt], None], int], None]


class Selector:
    """Chooses which tokens of a prompt stay. For a plain method, override `keep`."""

    shortens_prefill = False  # whether `survivors` may return indices
    needs_question = False  # whether it must end the prompt, so that a document cannot be read ahead

    def newest_kept(self) -> int | None:
        """How many of the newest tokens `keep_stored` always keeps; None if it is not to be called."""
        return None

    def for_model(self, architecture: Architecture, heads: range) -> "Selector":
        """The selector to use on a model of which this process holds these KV heads, or a ValueError."""
        return self

    def at(self, keep: float) -> "Selector":
        """This selector with the budget that `patch` was given."""
        raise ValueError(f"{type(self).__name__} has no budget to set: drop keep")

    def identity(self) -> object:
        """Its repr differs between selectors that keep different tokens."""
        return self

    def plan(self, prompts: list[Prompt], preview: Preview) -> tuple[str | None, list["Selector"]]:
        """The page format for a batch, if this selector chooses it, and `for_prompts`."""
        if any(prompt.pin is not None for prompt in prompts):
            raise ValueError(f"{type(self).__name__} cannot pin tokens: drop pin")
        return None, self.for_prompts([prompt.length for prompt in prompts], preview)

    def for_stored(self, held: Held) -> "Selector":
        """The selector whose `keep_stored` ranks this sequence again."""
        return self

    def for_turn(self, held: Held) -> "Selector":
        """The selector whose `keep` prunes this sequence's coming turn."""
        return self

    def overflows(self, held: Held) -> bool:
        """Whether the sequence must be ranked again now, however little it has grown."""
        return False

    def for_prompts(self, lengths: list[int], preview: Preview) -> list["Selector"]:
        """One selector for each sequence of a batch; return new objects to carry state across layers."""
        return [self] * len(lengths)

    def keep(self, prompt: LayerPrompt) -> Tensor:
        """Bool [Hkv, T], or [1, T] for all heads alike. Called on each layer in order; sliding ones ignore it."""
        raise NotImplementedError

    def keep_stored(self, layer: int, length: int) -> Tensor:
        """Like `keep`, on the host, for a sequence that short turns or an answer have grown to `length`."""
        raise NotImplementedError

    def survivors(self, layer: int) -> Tensor | None:
        """The sorted indices of the tokens that go on past this layer, or None for all."""
        return None

    def shortens(self, length: int) -> bool:
        """Whether a prompt of this length may lose tokens on its way through the layers."""
        return self.shortens_prefill

    def prunes_turn(self, length: int) -> bool:
        """Whether `keep` also applies to a later turn of this length. If not, the turn is stored whole."""
        return False


@dataclass(frozen=True)
class KeepAll(Selector):
    """Drops nothing. With a `kv_dtype`, it gives plain quantisation."""

    def keep(self, prompt: LayerPrompt) -> Tensor:
        return self.keep_stored(prompt.layer, prompt.k.shape[1])

    def keep_stored(self, layer: int, length: int) -> Tensor:
        return torch.ones(1, length, dtype=torch.bool)


class Strip(NamedTuple):
    """The tokens that some KV heads of one sequence and layer hold alike, offered to a codec."""

    layer: int
    k: Tensor  # [heads, n, D], rotated
    v: Tensor
    positions: Tensor  # int32 [n], on the host
    coded: slice  # the tokens to code, in whole blocks; the others stay exact in the pool
    q: Tensor | None = None  # [heads, G, T, D]: the prompt's queries times the softmax scale; at prefill only


# (function, *tensors): calls the function, compiled unless the model was patched with compile=False.
Launch = Callable[..., Any]


class Codec:
    """Stores old tokens in a form of its own, which is decoded into scratch pages at each step.

    For a plain method, override `encode` and `decode`.
    """

    sink = 8  # the first tokens stay exact
    tail = BLOCK  # and so do at least this many of the newest
    grows = True  # whether later tokens are coded too, as they age

    def for_model(self, architecture: Architecture, rotation: Rotation, *, pruned: bool) -> "Codec":
        """The codec to use on this model, or a ValueError. `pruned` says that a selector drops tokens first."""
        return self

    def at(self, keep: float) -> "Codec":
        """This codec with the budget that `patch` was given."""
        raise ValueError(f"{type(self).__name__} has no budget to set: drop keep")

    @property
    def format(self) -> str:
        """A saved cache is read only by a codec of the same format."""
        return type(self).__name__

    def coded_span(self, archive: Archive, tokens: int, head_dim: int) -> slice:
        """Which of the `tokens` that are still exact to add to `archive`."""
        return slice(self.sink, self.sink + max(tokens - self.sink - self.tail, 0) // BLOCK * BLOCK)

    def encode(self, archive: Archive, strip: Strip) -> Archive:
        """`archive`, which may be empty, with the strip's coded tokens added."""
        raise NotImplementedError

    def decode(
        self, archive: Archive, layer: int, picks: Tensor | None, launch: Launch
    ) -> tuple[Tensor, Tensor]:
        """Keys and values [heads, n, D], in any order: of all tokens, or of those that the reader picked."""
        raise NotImplementedError

    def encoder(self) -> "Encoder":
        """For one sequence's prompt. A codec that spans layers returns its own."""
        return Encoder(self)

    def reader(self) -> "Reader":
        """For one sequence's decode step."""
        return Reader()


class Encoder:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.archives: dict[int, list[Archive]] = defaultdict(list)  # by layer, in the order of their heads

    def add(self, strip: Strip) -> None:
        self.archives[strip.layer].append(extend(self.codec, Archive(len(strip.k)), strip))

    def finish(self) -> dict[int, list[Archive]]:
        return self.archives


class Reader:
    """Chooses which coded tokens a step reads. This base class reads them all."""

    def picks(self, layer: int) -> Tensor | None:
        """Indices into the layer's archive, in whole blocks, or None for all."""
        return None

    def observe(self, layer: int, q: Tensor, k: Tensor) -> None:
        """After each layer: its query [Hq, D], and the keys [Hkv, n, D] that were decoded for it."""


def extend(codec: Codec, archive: Archive, strip: Strip) -> Archive:
    """`codec.encode`, with the engine's own bookkeeping."""
    start, stop = strip.coded.start, strip.coded.stop
    if stop <= start:
        return archive
    end = int(strip.positions[stop - 1]) + 1
    return replace(codec.encode(archive, strip), tokens=archive.tokens + stop - start, end=end)
