"""Which model a cache belongs to."""

import math
from dataclasses import dataclass
from typing import Any

from flexdkv.architecture import Architecture

_FINGERPRINT_TOLERANCE = 0.1  # rounding differs between devices by a few percent in bfloat16


@dataclass(frozen=True)
class Origin:
    architecture: Architecture
    heads: range  # the KV heads that this process holds
    storage: str  # the name of the page format or the codec
    # The model's identity. A version 1 file has only some values that the weights gave for fixed tokens.
    model: str | tuple[float, ...] = ""

    def misfit(self, made_by: "Origin") -> str | None:
        """Why a cache from `made_by` cannot be used here, if it cannot."""
        if made_by.architecture != self.architecture:
            return f"the cache is for {made_by.architecture}, but the model is {self.architecture}"
        if made_by.heads != self.heads:
            return f"the cache holds KV heads {made_by.heads}, but this process has {self.heads}"
        if made_by.storage != self.storage:
            return f"the cache is stored as {made_by.storage}, but the model is patched for {self.storage}"
        own, other = self.model, made_by.model
        if isinstance(own, tuple) and isinstance(other, tuple) and len(own) == len(other):
            same = math.dist(own, other) <= _FINGERPRINT_TOLERANCE * math.hypot(*own)
        else:
            same = own == other
        return None if same else "the cache was made by a model with other weights, adapters or settings"

    def to_json(self) -> dict[str, Any]:
        heads = [self.heads.start, self.heads.stop]
        return {**vars(self), "architecture": self.architecture.to_json(), "heads": heads}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Origin":
        architecture, (start, stop) = Architecture.from_json(fields["architecture"]), fields["heads"]
        if not 0 <= start < stop <= architecture.kv_heads or not isinstance(fields["storage"], str):
            raise ValueError("inconsistent heads or storage")
        model = fields["model"] if isinstance(fields["model"], str) else tuple(map(float, fields["model"]))
        return cls(architecture, range(start, stop), fields["storage"], model)
