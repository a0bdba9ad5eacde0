"""Turning what a user names into a Pattern."""

import inspect
import re
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from flexdkv.architecture import Architecture
from flexdkv.files import PathLike
from flexdkv.identity import descends_from
from flexdkv.pattern import hub
from flexdkv.pattern.published import PICKLE_SUFFIXES, TABLE_SUFFIXES, merge_query_heads, reader_for
from flexdkv.pattern.rule import Pattern

_PUBLISHED_SUFFIXES = (*PICKLE_SUFFIXES, *TABLE_SUFFIXES, ".json")
# What a folder may hold, in the order tried.
_IN_FOLDER = (hub.FILENAME, "full_attention_heads.tsv", "moa_alpha_beta.json", "*.pt", "patterns/*.pt")


def load_pattern(source: PathLike, architecture: Architecture | None = None, **options: Any) -> Pattern:
    """Read a file, a folder, a glob or a Hub name. `architecture` gives head counts that files lack."""
    if _is_hub_name(source):
        place = {name: options.pop(name) for name in ("filename", "revision") if name in options}
        source = hub.download(str(source), **place)
    paths = _files_at(Path(source).expanduser())
    published = paths[0].suffix.lower() in _PUBLISHED_SUFFIXES
    if not published and len(paths) > 1:
        raise ValueError(f"name one of these files: {', '.join(map(str, paths))}")
    reader = reader_for(paths) if published else lambda: Pattern.read(paths[0])
    accepted = list(inspect.signature(reader).parameters)
    if unknown := sorted(options.keys() - set(accepted)):
        raise ValueError(
            f"{source} takes no option {', '.join(unknown)}; its format has {', '.join(accepted) or 'none'}"
        )
    if architecture is not None and "kv_heads" in accepted:
        options.setdefault("kv_heads", architecture.kv_heads)
    return reader(**options)


def pattern_for(source: Pattern | PathLike | None, model: Any, architecture: Architecture) -> Pattern:
    """The pattern that `patch` was given, checked against the model; None means the shipped one."""
    if source is None:
        source = _shipped_for(model, architecture)
    pattern = source if isinstance(source, Pattern) else load_pattern(source, architecture)
    if pattern.architecture is None and (query_heads := pattern.info.get("query_heads")):
        if query_heads != architecture.query_heads:
            raise ValueError(f"the pattern is for {query_heads} query heads, but the model is {architecture}")
        if pattern.kv_heads == query_heads:
            pattern = merge_query_heads(pattern, architecture.kv_heads)
    pattern.check_fits(architecture)
    return pattern if pattern.architecture else replace(pattern, architecture=architecture)


def shipped_pattern(name: str) -> Pattern:
    """The pattern shipped for the model of this Hub name, with or without its owner."""
    if pattern := find_shipped(name):
        return pattern
    raise _none_ships(name)


def find_shipped(name: str) -> Pattern | None:
    return next((p for p in _shipped() if f"/{p.info['model']}".lower().endswith(f"/{name}".lower())), None)


def _shipped_for(model: Any, architecture: Architecture) -> Pattern:
    """By the weights, since a folder's name says nothing of what it holds."""
    for pattern in _shipped():
        if pattern.architecture == architecture and descends_from(model, pattern.info["landmarks"]):
            return pattern
    raise _none_ships(model.name_or_path)


def _shipped() -> list[Pattern]:
    names = sorted(map(str, files("flexdkv.shipped").iterdir()))
    return [Pattern.read(name) for name in names if name.endswith(".safetensors")]


def _none_ships(name: str) -> ValueError:
    return ValueError(
        f"no pattern ships for {name or 'this model'}; "
        f"learn one with `flexdkv learn {name or 'MODEL'}` and pass its path"
    )


def _is_hub_name(source: PathLike) -> bool:
    """`owner/name`, unless it looks like a path: a mistyped one should not reach for the network."""
    return (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
        and not source.lower().endswith((".safetensors", *_PUBLISHED_SUFFIXES))
        and not Path(source).exists()
    )


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        for name in (*_IN_FOLDER, "*.safetensors"):
            if found := sorted(path.glob(name)):
                return found
        raise ValueError(f"the folder {path} holds no pattern: looked for {', '.join(_IN_FOLDER)}")
    if "*" in path.name and (found := sorted(path.parent.glob(path.name))):
        return found
    raise FileNotFoundError(f"no pattern file at {path}")
