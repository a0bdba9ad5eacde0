"""The shape of a model's attention, which a pattern or a saved cache must match."""

import re
from dataclasses import asdict, dataclass
from typing import Any

_MOST = 4096  # layers, heads or channels of a head; far above any model's


@dataclass(frozen=True)
class Architecture:
    model_type: str
    query_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # per layer: its sliding window, or None for full attention

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.query_heads // self.kv_heads

    def dense_bytes(self, tokens: int, itemsize: int) -> int:
        """The size of one sequence's unpruned cache."""
        stored = sum(min(tokens, window or tokens) for window in self.windows)
        return stored * self.kv_heads * 2 * self.head_dim * itemsize

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Any) -> "Architecture":
        """Read what `to_json` gave; anything else is a ValueError."""
        if not isinstance(fields, dict) or fields.keys() != cls.__annotations__.keys():
            raise ValueError(f"an architecture has the fields {', '.join(cls.__annotations__)}")
        name, windows = fields["model_type"], fields["windows"]
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{0,100}", name):
            raise ValueError("model_type must be a short name")
        for size in ("query_heads", "kv_heads", "head_dim"):
            _check_count(size, fields[size], _MOST)
        if fields["query_heads"] % fields["kv_heads"]:
            raise ValueError("query_heads must be a multiple of kv_heads")
        if not isinstance(windows, list | tuple) or not 1 <= len(windows) <= _MOST:
            raise ValueError(f"windows must list from 1 to {_MOST} layers")
        for window in windows:
            if window is not None:
                _check_count("a sliding window", window, 2**31 - 1)
        return cls(**{**fields, "windows": tuple(windows)})

    def __str__(self) -> str:
        sliding = [window for window in self.windows if window]
        note = f" ({len(sliding)} sliding over {max(sliding)} tokens)" if sliding else ""
        return (
            f"{self.model_type} with {self.layers} layers{note}, {self.query_heads} query heads and "
            f"{self.kv_heads} KV heads of width {self.head_dim}"
        )


def _check_count(name: str, value: Any, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r:.40}")
