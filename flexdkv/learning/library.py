"""`calibrate`, and the calibrations that a patched model makes when it first needs them."""

import os
import threading
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from huggingface_hub.utils import tqdm

from flexdkv.hf.routing import find_decoder
from flexdkv.hf.setup import check_tokenizer, find_tokenizer, held_heads
from flexdkv.hf.support import input_device, inspect_model, window_of
from flexdkv.identity import digest, model_identity, tokenizer_identity
from flexdkv.learning import calibration
from flexdkv.learning.frozen import frozen, require_output_layer
from flexdkv.learning.geometry import QUESTION_ROOM, blank_pattern
from flexdkv.learning.text import encode
from flexdkv.pattern import Pattern
from flexdkv.pattern.quality import Quality
from flexdkv.pattern.store import LEARNED, Store

DEFAULT_LENGTH, SHORTEST = 4096, 512
_FIRST_RUNG = 1024
_REACH = 1.5  # scores serve sequences up to this many times their own length
_LOCK = threading.RLock()  # calibrating changes the model's mode for a while


def calibrate(
    model: Any, tokenizer: Any = None, *, length: int | None = None, text: str | None = None
) -> Pattern:
    """Rank the distances that each layer and KV head needs, without training. The model is left as it was.

    `patch` does this by itself when it needs to. Call it to do the work ahead of time, or on your own text.
    Without `text`, the result is kept in the user's cache folder, and a second call reads it from there.

    Args:
        model: A causal language model, patched or not.
        tokenizer: The model's. Default: loaded from where the model came from.
        length: The context length to calibrate at, from 512 up. Default: 4,096, or the window if that is less.
            `patch` uses 1,024, 2,048, 4,096 and so on.
        text: Your own prose, of at least `length` tokens, in place of the generated stories.

    Returns:
        A pattern with scores for any budget, and the measured losses in `info["quality"]`. Its own bits are
        the fewest unrounded tokens that pass the quality check.

    Raises:
        ValueError: The model is not supported or has no tokenizer, or `length` or `text` does not fit.

    Example:
        >>> pattern = flexdkv.calibrate(model, length=4096)
        >>> flexdkv.patch(model, pattern, budget=0.125)
    """
    check_tokenizer(tokenizer)
    library = Library(model, tokenizer or find_tokenizer(model))
    length = min(DEFAULT_LENGTH, library.window) if length is None else length
    if type(length) is not int or not SHORTEST <= length <= library.window:
        raise ValueError(
            f"length must be a whole number from {SHORTEST} to the model's window of {library.window}, "
            f"not {length!r:.40}"
        )
    if text is None:
        return library.at(length)
    if not isinstance(text, str):
        raise ValueError(f"text must be one string, not a {type(text).__name__}")
    if (tokens := len(encode(library.tokenizer, text[: 64 * length]))) < length:
        raise ValueError(f"the text has {tokens} tokens, fewer than the length {length}")
    with _LOCK:
        return library.measure(length, text=text)


def store_of(model: Any) -> Store:
    return Store(model_identity(find_decoder(model)))


class Library:
    """One model's patterns for a ladder of lengths, each with its quality table.

    Where `start` or a stored pattern from `learn` reaches, its scores are used and only the table is measured.
    """

    def __init__(self, model: Any, tokenizer: Any, start: Pattern | None = None) -> None:
        self.model, self.tokenizer, self.architecture = model, tokenizer, inspect_model(model)
        self.window, self._given = max(window_of(model.config), SHORTEST), start
        self._rungs: dict[int, Pattern] = {}
        require_output_layer(model)
        if tokenizer is None:
            raise ValueError(
                f"no pattern was made for {model.name_or_path or 'this model'}, and calibrating one needs its "
                "tokenizer, which was not found: pass tokenizer="
            )
        if len(held_heads(model, self.architecture)) < self.architecture.kv_heads:
            raise ValueError(
                "a tensor-parallel model cannot be calibrated: call flexdkv.calibrate on the whole model, "
                "and pass that pattern with a budget"
            )

    @cached_property
    def start(self) -> Pattern | None:
        if self._given is not None:
            return self._given
        learned = store_of(self.model).read(LEARNED)
        usable = learned and learned.scores is not None and learned.architecture == self.architecture
        return learned if usable else None

    def geometries(self) -> list[tuple[int, int]]:
        return [(calibration.SINK, calibration.RECENT), *([(x.sink, x.recent)] if (x := self.start) else [])]

    def identity(self) -> object:
        return calibration.RECIPE, self.start

    def near(self, length: int) -> Pattern:
        rung = _FIRST_RUNG
        while rung * _REACH < length:
            rung *= 2
        rung = min(rung, self.window)
        if rung not in self._rungs:
            start = self.start if self.start and rung <= self.start.length * _REACH else None
            self._rungs[rung] = self._largest_that_fits(rung, start)
        return self._rungs[rung]

    def at(self, length: int, start: Pattern | None = None) -> Pattern:
        """The stored calibration for exactly this length, made now if there is none."""
        name = f"{length}-{digest(calibration.RECIPE, tokenizer_identity(self.tokenizer), start)}"
        with _LOCK:
            return store_of(self.model).made_once(name, lambda: self.measure(length, start))

    def measure(self, length: int, start: Pattern | None = None, text: str | None = None) -> Pattern:
        bar = tqdm(desc=f"flexdkv is calibrating for {length:,} tokens", total=calibration.STEPS, leave=False)
        with bar, frozen(self.model):
            tokens = min(length, self.window - QUESTION_ROOM)
            work = calibration.Calibration(self.model, self.tokenizer, tokens, text, bar.update)
            if start is None:
                block = max(64, length // 256)
                blank = blank_pattern(self.architecture, length, block, calibration.SINK, calibration.RECENT)
                info = {"model": self.model.name_or_path, "method": "calibration", "length": length}
                start = work.scored(replace(blank, info=info))
            pattern = work.checked(start)
        quality = Quality.of(pattern)
        assert quality is not None
        least = replace(pattern, bits=torch.zeros_like(pattern.bits)).keep
        return pattern.at(max(quality.least_share("plain") or 1, least))

    def _largest_that_fits(self, length: int, start: Pattern | None) -> Pattern:
        """A calibration holds one dense cache. Where that is too much, a shorter one is stretched."""
        if length > _FIRST_RUNG and not self._host_has_room(length):
            return self._largest_that_fits(length // 2, start)
        try:
            return self.at(length, start)
        except torch.OutOfMemoryError:
            if length <= _FIRST_RUNG:
                raise
        return self._largest_that_fits(length // 2, start)  # outside the handler, which holds the tensors

    def _host_has_room(self, length: int) -> bool:
        """A host that runs out of memory ends the process, and raises nothing."""
        if input_device(self.model).type != "cpu" or not hasattr(os, "sysconf"):
            return True
        spare = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        spare -= sum(x.nbytes for x in self.model.parameters() if x.is_cpu and type(x) is torch.nn.Parameter)
        return self.architecture.dense_bytes(length, self.model.dtype.itemsize) <= spare / 4
