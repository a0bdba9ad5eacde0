"""Tables of numbers in other projects' files: delimited text, JSON and pickled tensors."""

import csv
import json
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flexdkv.files import read_text

MAX_BYTES = 256 * 2**20  # a published pattern takes about 1 MB
MAX_TEXT_BYTES = 16 * 2**20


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
    _check_size(path, MAX_BYTES)
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer: fetch the file itself with `git lfs pull`")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors and plain values") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{path} is damaged or was not written by torch.save: {error}") from None


def as_table(values: Any, name: str, axes: str) -> Tensor:
    """`values` as finite numbers with one dimension for each of the comma-separated `axes`."""
    try:
        table = torch.as_tensor(values, dtype=torch.float64).detach()
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{name} must be numbers in the shape [{axes}]: {error}") from None
    if table.ndim != axes.count(",") + 1 or not table.numel():
        raise ValueError(f"{name} must have the shape [{axes}], not {list(table.shape)}")
    if not table.isfinite().all():
        raise ValueError(f"{name} is not a finite number at {(~table.isfinite()).nonzero()[0].tolist()}")
    return table


def _score(cell: str, column: int) -> float:
    number = cell.strip().replace(",", ".")  # scores have no thousands, so a comma is the decimal mark
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number) or abs(float(number)) >= 2:
        raise ValueError(
            f"column {column} holds {cell[:40]!r}, not a score from 0 to 1; "
            "the table has one line per layer and no title, header or row labels"
        )
    return float(number)


def _read_small_text(path: Path) -> str:
    _check_size(path, MAX_TEXT_BYTES)
    return read_text(path)


def _check_size(path: Path, limit: int) -> None:
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is too large for a pattern: the limit is {limit // 2**20} MiB")
