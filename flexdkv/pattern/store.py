"""The patterns that were made on this machine, in the user's cache folder."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from flexdkv.files import locked
from flexdkv.pattern.rule import Pattern

LEARNED = "learned"


def cache_folder() -> Path:
    if chosen := os.environ.get("FLEXDKV_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "flexdkv")  # noqa: PTH111


class Store:
    """One model's patterns. A folder or a file that cannot be used costs time, and is never an error."""

    def __init__(self, identity: str) -> None:
        self.folder = cache_folder() / identity

    def read(self, name: str) -> Pattern | None:
        try:
            return Pattern.read(self.folder / f"{name}.safetensors")
        except (OSError, ValueError):
            return None

    def write(self, name: str, pattern: Pattern) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            pattern.save(self.folder / f"{name}.safetensors")
        except (OSError, ValueError) as error:
            logging.getLogger("flexdkv").warning(
                "flexdkv cannot keep this pattern for later runs (%s): set FLEXDKV_CACHE to a writable folder",
                error,
            )

    def made_once(self, name: str, make: Callable[[], Pattern]) -> Pattern:
        """The stored pattern, or else `make`'s. A process that finds another making it waits for that."""
        if found := self.read(name):
            return found
        with ExitStack() as held:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(self.folder, wait=True))
            if found := self.read(name):
                return found
            pattern = make()
            self.write(name, pattern)
            return pattern
