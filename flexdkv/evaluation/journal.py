"""Finished measurements on disk, so that a killed run resumes and a wider run reuses them."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from flexdkv.files import check_ours

# A generated answer stays text, and is scored when the report is made. A `worth` probe gives several numbers.
Value = float | str | list[float]


class Entry(NamedTuple):
    kept: float  # share of the dense cache's bytes
    value: Value


class Journal:
    """One append-only file per process. Keys are digests of all that a measurement depends on."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self.path = folder / f"journal-{rank}.jsonl"
        check_ours(self.path, "journal")
        self.entries: dict[str, Entry] = {}
        for path in sorted(folder.glob("journal-*.jsonl")):
            for line in path.read_bytes().splitlines():
                # A line that a kill cut short is measured again.
                with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
                    key, kept, value = json.loads(line)
                    if isinstance(value, list):
                        loss, dense, bare, kl = map(float, value)
                        value = [loss, dense, bare, kl]
                    self.entries[key] = Entry(
                        float(kept), value if isinstance(value, str | list) else float(value)
                    )

    def add(self, entries: Mapping[str, Entry]) -> None:
        self.entries.update(entries)
        with self.path.open("a", encoding="ascii") as file:
            # The newline comes first, to close any line that was cut short.
            file.write("".join(f"\n{json.dumps([key, *entry])}" for key, entry in entries.items()))
