"""JSON Lines, with errors that name the line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flexdkv.files import read_text

MAX_BYTES = 2 * 2**30
_BETWEEN_ROWS = re.compile(r"[\s\ufeff,\[\]]*")  # which also lets in a JSON array, and files joined by `cat`
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    place: str

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.place}: {cause}")

    def get(self, *names: str) -> Any:
        """The first of these fields that the row has."""
        for name in names:
            if self.fields.get(name) is not None:
                return self.fields[name]
        present = ", ".join(name for name, value in self.fields.items() if value is not None)
        raise self.error(f"no `{names[0]}`; the row has {present or 'no fields'}")

    def text(self, *names: str) -> str:
        return self._text(self.get(*names), names[0])

    def texts(self, *names: str) -> list[str]:
        """A field that is a list of texts, or just one."""
        value = self.get(*names)
        if value == []:
            raise self.error(f"`{names[0]}` is empty")
        return [self._text(item, names[0]) for item in (value if isinstance(value, list) else [value])]

    def _text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            raise self.error(f"`{name}` must be text, not {json.dumps(value)[:40]}")
        if not value.strip():
            raise self.error(f"`{name}` is empty")
        if _SURROGATE.search(value):
            raise self.error(f"`{name}` holds half of a character (a lone surrogate escape)")
        return value


def read_rows(path: Path) -> Iterator[Row]:
    """The file's objects. Numbers stay as they were written, so that an answer of 1.50 is not 1.5."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 2**30} GiB: split it")
    text = read_text(path)
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)
    end, counted, line = 0, 0, 1
    while (start := _BETWEEN_ROWS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        place = f"{path}, line {line}"
        try:
            fields, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{place}: not valid JSON ({error})") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None
        if not isinstance(fields, dict):
            raise ValueError(f"{place}: each row must be a JSON object")
        yield Row(fields, place)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {name.strip().lower(): value for name, value in pairs}
    if len(fields) < len(pairs):
        raise ValueError("a field appears twice in one object")
    return fields
