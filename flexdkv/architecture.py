"""The shape of a model's attention, which a pattern or a saved cache must match."""

from dataclasses import asdict, dataclass
from typing import Any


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
    def from_json(cls, fields: dict[str, Any]) -> "Architecture":
        return cls(**{**fields, "windows": tuple(fields["windows"])})

    def __str__(self) -> str:
        sliding = [window for window in self.windows if window]
        note = f" ({len(sliding)} sliding over {max(sliding)} tokens)" if sliding else ""
        return (
            f"{self.model_type} with {self.layers} layers{note}, {self.query_heads} query heads and "
            f"{self.kv_heads} KV heads of width {self.head_dim}"
        )
