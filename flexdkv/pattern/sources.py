"""Turning what a user names into a Pattern."""

from importlib.resources import files
from typing import Any

from flexdkv.architecture import Architecture
from flexdkv.files import PathLike
from flexdkv.pattern.rule import Pattern


def load_pattern(source: PathLike, **format_options: Any) -> Pattern:
    return Pattern.read(source)


def pattern_for(source: Pattern | PathLike | None, model_name: str, architecture: Architecture) -> Pattern:
    """The pattern that `patch` was given, checked against the model; None means the shipped one."""
    if source is None:
        source = shipped_pattern(model_name)
    pattern = source if isinstance(source, Pattern) else load_pattern(source)
    pattern.check_fits(architecture)
    return pattern


def shipped_pattern(model_name: str) -> Pattern:
    """The pattern shipped for a model, by its Hub name or the path of a copy of it."""
    for file in files("flexdkv.shipped").iterdir():
        stem = file.name.removesuffix(".safetensors")
        if stem != file.name and stem.lower() in model_name.lower():
            return Pattern.read(str(file))
    raise ValueError(
        f"no pattern ships for {model_name or 'this model'}; "
        f"learn one with `flexdkv learn {model_name or 'MODEL'}` and pass its path"
    )
