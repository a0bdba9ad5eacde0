"""Prints an answer as it comes, and times it."""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import pairwise
from typing import Any

from transformers import TextStreamer

from flexdkv.printing import escape_controls


class TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._arrivals: list[float] = []
        self._waiting = ExitStack()

    @contextmanager
    def until_first_token(self, indicator: AbstractContextManager[Any]) -> Iterator[None]:
        with self._waiting:
            self._waiting.enter_context(indicator)
            yield

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt:
            self._waiting.close()
            self._arrivals.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """An answer may quote the document's control codes, which a terminal would obey."""
        super().on_finalized_text(escape_controls(text) if sys.stdout.isatty() else text, stream_end)

    def summary(self) -> str:
        """By the median step, which a compilation does not move."""
        if len(self._arrivals) < 2:
            return "1 token"
        step = statistics.median(later - earlier for earlier, later in pairwise(self._arrivals))
        return f"{len(self._arrivals)} tokens, {1 / step:.1f} tokens/s"
