"""Text for terminals and reports. Names and notes come from users' files, so they are made harmless first."""

import re
from collections.abc import Callable, Sequence

# Control codes but tab and newline, marks that reorder a line, and halves of characters.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """`text` with what a terminal would obey spelled out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(value: object) -> str:
    return escape_controls(" ".join(str(value).split()))


def aligned(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str]) -> list[list[str]]:
    """The cells, each padded to its column's width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(justify, row, widths)) for row in rows]
