"""Filler text. It is read from Python's standard library, so learning needs no download."""

import inspect
import random
import re
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

REPEATED_SENTENCE = "The afternoon was mild and the road went on past the fields.\n\n"

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_DOCSTRING = re.compile(r'^ *r?"""(.*?)"""', re.DOTALL | re.MULTILINE)
_SHORTEST_DOCSTRING = 240  # shorter ones are labels rather than prose


def training_texts() -> list[str]:
    """Filler to learn on, one entry per document in turn: mostly prose, with some code and some monotony."""
    reference, docstrings = _reference(), _docstrings(held_out=False)
    return [reference, docstrings, _code(), reference, docstrings, REPEATED_SENTENCE]


def held_out_text() -> str:
    """Prose that no recipe learns on: the docstrings of a third of the standard library's files."""
    learned = {*_reference().split("\n\n"), *_docstrings(held_out=False).split("\n\n")}
    return "\n\n".join(part for part in _docstrings(held_out=True).split("\n\n") if part not in learned)


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def excerpt(tokenizer: Any, text: str, tokens: int, rng: random.Random) -> list[int]:
    """Exactly `tokens` tokens from a random word of `text` onwards, going round at its end."""
    start = text.rfind(" ", 0, rng.randrange(len(text))) + 1
    text, characters = text[start:] + text[:start], 6 * tokens
    while True:
        ids = encode(tokenizer, (text * (characters // len(text) + 1))[:characters])
        if len(ids) > tokens:
            return ids[:tokens]
        if not ids:
            raise ValueError("the tokenizer makes no tokens of the text")
        characters *= 2


def unwrap(texts: Iterable[str]) -> str:
    """Unwrapped paragraphs, each once: a repeat would make prose look like a copying task."""
    paragraphs = (" ".join(part.split()) for text in texts for part in re.split(r"\n\s*\n", text))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def split_own_text(tokenizer: Any, texts: Iterable[str], length: int) -> tuple[str, str]:
    """A user's documents as a part to learn on and a held-out end, each enough for one context."""
    text = "\n\n".join(texts)
    tokens = len(encode(tokenizer, text))
    if tokens < 2 * length:
        raise ValueError(
            f"the text has {tokens} tokens, and learning at length {length} needs {2 * length}, half of them "
            "held out: give more text or a shorter length"
        )
    cut = round(len(text) * (1 - max(0.2, length / tokens)))
    return text[:cut], text[cut:]


@cache
def _reference() -> str:
    from pydoc_data.topics import topics

    return unwrap(topics.values())


@cache
def _docstrings(held_out: bool) -> str:
    found = (match[1] for source in _sources(held_out) for match in _DOCSTRING.finditer(source))
    return unwrap(inspect.cleandoc(text) for text in found if len(text) >= _SHORTEST_DOCSTRING)


@cache
def _code() -> str:
    return "\n".join(_sources(held_out=False))


def _sources(held_out: bool) -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    folders = [root, *(f for f in root.iterdir() if f.is_dir() and f.name not in _SKIPPED_FOLDERS)]
    files = sorted(file for folder in folders for file in folder.glob("*.py"))
    if not files:
        raise ValueError(f"this Python has no library source in {root} to use as filler: pass your own text")
    for file in files:
        if (zlib.crc32(file.relative_to(root).as_posix().encode()) % 3 == 0) == held_out:
            yield file.read_text(encoding="utf-8", errors="replace")
