"""Spends a budget: the page format is chosen first, and then the best-scored tokens that fit."""

import functools
import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch

from flexdkv.architecture import Architecture
from flexdkv.cache.pages import PAGE
from flexdkv.methods.allowance import Budget, Footprint
from flexdkv.methods.distance import ByDistance, reaching
from flexdkv.methods.seams import Held, KeepAll, Preview, Prompt, Selector
from flexdkv.pattern import Pattern
from flexdkv.pattern.quality import Quality

SHORT = 512  # a prompt of up to this many tokens is stored whole
_LEAST = 256  # tokens that always have room after the pinned ones, and in each later part of a sequence
_SHARE_HOLDS_FROM = 2048  # tokens; below this, nobody is told that SHORT outweighs a share

Fits = Callable[[np.ndarray], bool]  # whether rows [pruned layers, heads] of this many tokens are allowed


class Patterns(Protocol):
    """Scores for a sequence of any length."""

    def near(self, length: int) -> Pattern:
        """With scores. The first call for a length may take as long as several prefills."""

    def geometries(self) -> list[tuple[int, int]]:
        """Each sink and recent window that `near` may give."""

    def identity(self) -> object:
        """Differs between sources that give different scores."""


@dataclass(frozen=True)
class OnePattern:
    pattern: Pattern

    def near(self, length: int) -> Pattern:
        return self.pattern

    def geometries(self) -> list[tuple[int, int]]:
        return [(self.pattern.sink, self.pattern.recent)]

    def identity(self) -> object:
        return self.pattern


@dataclass(frozen=True)
class Budgeted(Selector):
    """Distance-KV within a budget. It answers the engine with plain selectors, made for each sequence."""

    patterns: Patterns
    budget: Budget
    pin: int | None  # as given to `patch`
    default_pin: Callable[[torch.Tensor | None], int]  # from a prompt's ids
    footprints: Mapping[str, Footprint]  # of the formats to choose from, widest first
    architecture: Architecture
    heads: range
    itemsize: int  # of a dense key
    window: int  # the model's longest sequence
    said: dict[object, str] = field(default_factory=dict)  # the lines logged so far, each once

    def __post_init__(self) -> None:
        narrowest = [*self.footprints][-1]
        if self.budget.kind in ("share", "size"):
            pin = self.pin or 0
            least = self._smallest(narrowest, self.window, min(self._whole(pin), self.window))
            if least.amount > self.budget.amount and (self.budget.kind == "size" or least.amount <= 1):
                raise ValueError(self._too_small(least, f" with pin={pin}" * (pin > 0)))

    def identity(self) -> object:
        return self.patterns.identity(), self.budget, self.pin, [*self.footprints]

    def newest_kept(self) -> int:
        return min(recent for _, recent in self.patterns.geometries())

    def prunes_turn(self, length: int) -> bool:
        return length > (self._least if self.budget.kind == "size" else self._whole(0))

    def plan(self, prompts: list[Prompt], preview: Preview) -> tuple[str, list[Selector]]:
        pins = [min(self._pin_of(prompt), prompt.length) for prompt in prompts]
        storage = self._storage(*max(zip((prompt.length for prompt in prompts), pins, strict=True)))
        return storage, [self._first(storage, *pair) for pair in zip(prompts, pins, strict=True)]

    def overflows(self, held: Held) -> bool:
        if self.budget.kind != "size":
            return False
        footprint = self.footprints[held.storage]
        return footprint.nbytes(self._counts(held), held.length, growing=True) > self._ceiling(held, 0)

    def for_stored(self, held: Held) -> Selector:
        pin = max(held.frozen, self.pin or 0)
        if held.length <= pin + self._least:
            return KeepAll()
        stored = torch.from_numpy(
            np.stack([held.sequence.stored(layer, held.length) for layer in self._pruned])
        )
        if self.budget.kind == "size":
            fits = self._within(held.storage, held.length, self._ceiling(held, 1 / 4))
        else:
            least = stored[..., :pin].sum(2).numpy() + self._whole(0)
            fits = self._by_share(held.storage, held.length, least, growing=True)
        return self._choose(held.length, held.length, pin, fits, stored)

    def for_turn(self, held: Held) -> Selector:
        before, length = self._counts(held), held.length + held.coming
        pin = max((self.pin or 0) - held.length, 0)
        if self.budget.kind == "size":
            fits = self._within(held.storage, length, self._size - self._reserve(held.storage))
        else:
            fits = self._by_share(held.storage, length, before + self._whole(pin), growing=True)
        return self._choose(held.coming, length, pin, lambda kept: fits(before + kept))

    # The first turn

    def _pin_of(self, prompt: Prompt) -> int:
        given = self.pin if prompt.pin is None else prompt.pin
        return self.default_pin(prompt.ids) if given is None else given

    def _storage(self, length: int, pin: int) -> str:
        names, kind = [*self.footprints], self.budget.kind
        if len(names) == 1 or (kind == "auto" and length <= self._whole(pin)):
            return names[0]
        if kind == "auto":
            shares = {name: self._quality(length).least_share(name) for name in names}
            return min(names, key=lambda name: (shares[name] or np.inf) * self.footprints[name].slot)
        # Tokens cannot be rounded later, so they stay as they are only if the longest sequence would fit.
        for name, tokens in zip(names[:-1], (self.window, length), strict=False):
            if self._smallest(name, tokens, tokens).amount <= self.budget.amount:
                return name
        if length <= self._whole(pin):
            by_slots = (n for n in names[1:] if self._slot_share(n) <= self.budget.amount and kind == "share")
            return next(by_slots, names[-1])
        if (quality := Quality.of(self.patterns.near(length))) is None:
            return names[-1]

        def loss(name: str) -> float:
            def is_over(kept: int) -> bool:
                return self._smallest(name, length, kept).amount > self.budget.amount

            most = bisect_left(range(1, length + 1), True, key=is_over)
            return quality.loss(name, most / length) if most >= self._whole(pin) else np.inf

        return min(reversed(names), key=loss)

    def _first(self, storage: str, prompt: Prompt, pin: int) -> Selector:
        length, kind = prompt.length, self.budget.kind
        whole = min(self._whole(pin), length)
        least = self._smallest(storage, length, whole)
        if kind in ("share", "size") and least.amount > self.budget.amount:
            message = self._too_small(least, f" for {length:,} tokens of which {pin:,} are pinned")
            if kind == "size" or (whole > self._whole(0) and (prompt.pin, self.pin) != (None, None)):
                raise ValueError(message)
            if whole > self._whole(0) or length >= _SHARE_HOLDS_FROM:
                self._say("over", f"{message}, and flexdkv stores that much")
        if length == whole:
            return KeepAll()
        if kind == "size":
            fits = self._within(storage, length, self._size - 3 * self._reserve(storage))
        else:
            fits = self._by_share(
                storage, length, np.full((len(self._pruned), len(self.heads)), whole), pin=pin
            )
        chosen = self._choose(length, length, pin, fits)
        if isinstance(chosen, ByDistance) or kind == "auto":
            self._report(storage, length, chosen)
        return chosen

    def _report(self, storage: str, length: int, chosen: Selector) -> None:
        pattern = self.patterns.near(length)
        if (quality := Quality.of(pattern)) is None or self.budget.kind == "keep":
            return
        share = chosen.pattern.kept_share(length) if isinstance(chosen, ByDistance) else 1
        self._say(
            (pattern.length, storage),
            f"flexdkv keeps {share:.0%} of {length:,} tokens {'unrounded' if storage == 'plain' else f'in {storage}'}"
            f", about {share * self._slot_share(storage):.0%} of the dense cache. In its calibration, that kept "
            f"{1 - quality.loss(storage, share):.1%} of the context's effect on {quality.questions} answers.",
        )

    # What fits

    def _by_share(
        self, storage: str, length: int, least: np.ndarray, pin: int = 0, *, growing: bool = False
    ) -> Fits:
        """For a budget that grows with the sequence. As much as rows of `least` tokens always fits."""
        if self.budget.kind == "share":
            size = functools.partial(self.footprints[storage].nbytes, length=length, growing=growing)
            limit = max(self.budget.amount * self._dense(length), size(least))
            return lambda kept: size(kept) <= limit

        @functools.cache  # and lazy, so that a short sequence asks for no calibration
        def most() -> float:
            share, pinned = self.budget.amount, 0
            if self.budget.kind == "auto":  # pinned tokens come on top of those that passed the check
                share, pinned = self._quality(length).least_share(storage) or 1, max(pin - _LEAST, 0)
            sliding = sum(min(length, window or 0) for window in self.architecture.windows) * len(self.heads)
            return share * (sliding + length * least.size) - sliding + pinned * least.size

        return lambda kept: kept.sum() <= least.sum() or kept.sum() <= most()

    def _within(self, storage: str, length: int, limit: float) -> Fits:
        # Sliding layers fill up later, so they count as full from the start.
        length = max(length, self.window)
        return lambda kept: self.footprints[storage].nbytes(kept, length, growing=True) <= limit

    def _reserve(self, storage: str) -> float:
        """Of a size, this much is left for each of a chat's history, its newest turn and the answer."""
        return max(self.footprints[storage].tokens(self._least + 2 * PAGE), self._size / 16)

    def _ceiling(self, held: Held, slack: float) -> float:
        """The most of a size that a sequence may hold before the coming pass, less `slack` reserves."""
        footprint, reserve = self.footprints[held.storage], self._reserve(held.storage)
        if not held.is_turn:
            return self._size - footprint.tokens(held.coming) - slack * reserve
        frozen = np.stack([held.sequence.stored(layer, held.frozen).sum(1) for layer in self._pruned])
        free = self._size - reserve - footprint.nbytes(frozen, held.length, growing=True)
        return self._size - reserve - min(footprint.tokens(held.coming), free / 2) - slack * reserve

    def _smallest(self, storage: str, length: int, kept: int) -> Budget:
        """The smallest budget of this kind for a first turn that keeps `kept` tokens in each row."""
        footprint = self.footprints[storage]
        if self.budget.kind != "size":
            return Budget("share", footprint.nbytes(kept, length) / self._dense(length))
        first = footprint.nbytes(kept, max(length, self.window), growing=True)
        size = max(first + 3 * footprint.tokens(self._least + 2 * PAGE), first * 16 / 13)
        return Budget("size", size * self._shards)

    def _choose(
        self, length: int, whole_length: int, pin: int, fits: Fits, stored: torch.Tensor | None = None
    ) -> Selector:
        """The best bins of `length` tokens that fit. `stored` [pruned layers, heads, length] marks those left."""
        rows = len(self._pruned), len(self.heads)
        if not length or fits(np.full(rows, length) if stored is None else stored.sum(2).numpy()):
            return KeepAll()
        pattern = reaching(self.patterns.near(whole_length), length)
        pattern = replace(pattern, sink=max(pattern.sink, pin))
        assert pattern.scores is not None
        bins, tokens = pattern.token_bins(length), torch.zeros(*rows, pattern.bins + 1, dtype=torch.int32)
        for layer, own in enumerate(tokens):
            own.index_add_(
                1, bins, torch.ones(rows[1], length).int() if stored is None else stored[layer].int()
            )
        mine = self._pruned, slice(self.heads.start, self.heads.stop)
        scores = pattern.scores[mine]
        ranks = scores.flatten().argsort(descending=True, stable=True).argsort().view_as(scores)

        def is_over(count: int) -> bool:
            return not fits(((tokens[..., :-1] * (ranks < count)).sum(-1) + tokens[..., -1]).numpy())

        bits = torch.zeros_like(pattern.bits)
        bits[mine] = ranks < bisect_left(range(1, ranks.numel() + 1), True, key=is_over)
        return ByDistance(replace(pattern, bits=bits), self.heads)

    def _counts(self, held: Held) -> np.ndarray:
        return held.length - held.sequence.dropped[self._pruned]

    def _whole(self, pin: int) -> int:
        """A prompt of up to this many tokens is not pruned, and a longer one has room for as many."""
        return max(SHORT, pin + self._least)

    def _quality(self, length: int) -> Quality:
        quality = Quality.of(self.patterns.near(length))
        assert quality is not None
        return quality

    def _dense(self, length: int) -> float:
        return self.architecture.dense_bytes(length, self.itemsize) / self._shards

    def _slot_share(self, storage: str) -> float:
        return self.footprints[storage].slot / (2 * self.architecture.head_dim * self.itemsize)

    def _too_small(self, least: Budget, case: str) -> str:
        return f"budget={self.budget} is too small{case}: the smallest that can be met is {least}"

    def _say(self, topic: object, line: str) -> None:
        if topic not in self.said:
            self.said[topic] = line
            logging.getLogger("flexdkv").warning(line)

    @property
    def _least(self) -> int:
        return max(_LEAST, *map(sum, self.patterns.geometries()))

    @property
    def _pruned(self) -> list[int]:
        return [layer for layer, window in enumerate(self.architecture.windows) if window is None]

    @property
    def _shards(self) -> int:
        return self.architecture.kv_heads // len(self.heads)

    @property
    def _size(self) -> float:
        return self.budget.amount / self._shards
