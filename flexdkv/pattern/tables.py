"""Tables of numbers in other projects' files: delimited text, JSON and pickled tensors."""

import csv
import json
import math
import pickle
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flexdkv.files import read_text

MAX_BYTES = 256 * 2**20  # a published pattern takes about 1 MB
MAX_TEXT_BYTES = 16 * 2**20
MAX_HEADS = 2**15  # over all layers; the largest models have half as many
MAX_VALUES = 2**23  # a published pattern has about a million


def read_scores(path: Path) -> Tensor:
    """One line per layer of scores near [0, 1], as published or as a spreadsheet saves them again."""
    text = _read_small_text(path)
    delimiter = next((mark for mark in "\t;," if mark in text), " ")
    lines = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[float]] = []
    try:
        for cells in lines:
            while cells and not cells[-1].strip():
                cells.pop()
            if not cells or f"{cells[0]} ".startswith(("# ", "sep=")):  # but #N/A is a broken score
                continue
            check_size([len(rows) + 1, len(cells)], "the table")
            rows.append([_score(cell, column) for column, cell in enumerate(cells, 1)])
            if len(cells) != len(rows[0]):
                raise ValueError(f"{len(cells)} scores, but the first layer has {len(rows[0])}")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {lines.line_num}: {error}") from None
    if not rows:
        raise ValueError(f"{path} holds no scores")
    return torch.tensor(rows, dtype=torch.float64)


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_read_small_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path}: its JSON is nested too deeply") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_pickle(path: Path) -> Any:
    """What `torch.save` wrote, provided that it is only tensors and plain values: no code runs."""
    _check_bytes(path, path.stat().st_size, MAX_BYTES)
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer: fetch the file itself with `git lfs pull`")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _check_bytes(path, sum(entry.file_size for entry in archive.infolist()), MAX_BYTES)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors and plain values") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is damaged or was not written by torch.save: {error}") from None


def as_table(values: Any, name: str, axes: str) -> Tensor:
    """`values` as finite numbers with one dimension for each of the comma-separated `axes`."""
    # The shape comes first: an expanded tensor, or a list that repeats one row, is tiny until it is copied.
    shape: list[int] = []
    first = values
    while isinstance(first, list | tuple) and len(shape) < 4:
        shape.append(len(first))
        first = first[0] if first else 0
    if isinstance(first, Tensor):
        if first.layout != torch.strided or first.is_nested or first.is_meta or first.is_complex():
            raise ValueError(f"{name} must be a dense tensor of real numbers")
        shape += first.shape
    if len(shape) != axes.count(",") + 1 or 0 in shape:
        raise ValueError(f"{name} must have the shape [{axes}], not {shape}")
    check_size(shape, name)
    try:
        table = torch.as_tensor(values, dtype=torch.float64).detach()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{name} must be numbers in the shape [{axes}]: {error}") from None
    if list(table.shape) != shape:
        raise ValueError(f"{name} must be numbers in the shape [{axes}]")
    if not table.isfinite().all():
        raise ValueError(f"{name} is not a finite number at {(~table.isfinite()).nonzero()[0].tolist()}")
    return table


def check_size(shape: Sequence[int], name: str, most_values: int | None = MAX_VALUES) -> None:
    """Refuse [layers, heads, ...] that no model has, before memory is spent on each head."""
    if math.prod(shape[:2]) > MAX_HEADS or (most_values and math.prod(shape) > most_values):
        raise ValueError(f"{name} is too large for a pattern: its shape is {list(shape)}")


def _score(cell: str, column: int) -> float:
    number = cell.strip().replace(",", ".")  # scores have no thousands, so a comma is the decimal mark
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number) or abs(float(number)) >= 2:
        raise ValueError(
            f"column {column} holds {cell[:40]!r}, not a score from 0 to 1; "
            "the table has one line per layer and no title, header or row labels"
        )
    return float(number)


def _read_small_text(path: Path) -> str:
    _check_bytes(path, path.stat().st_size, MAX_TEXT_BYTES)
    return read_text(path)


def _check_bytes(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{path} is too large for a pattern: the limit is {limit // 2**20} MiB")
