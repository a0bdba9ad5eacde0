"""Which model a cache belongs to."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flexdkv.architecture import Architecture
from flexdkv.hf.context import Context, record_context
from flexdkv.hf.support import input_device

_FINGERPRINT_TOKEN = 7
_FINGERPRINT_TOLERANCE = 0.1  # rounding differs between devices by a few percent in bfloat16


@dataclass(frozen=True)
class Origin:
    architecture: Architecture
    heads: range  # the KV heads that this process holds
    storage: str  # how tokens are coded
    fingerprint: tuple[float, ...]  # some values that the weights give for fixed tokens

    def misfit(self, made_by: "Origin") -> str | None:
        """Why a cache from `made_by` cannot be used here, if it cannot."""
        if made_by.architecture != self.architecture:
            return f"the cache is for {made_by.architecture}, but the model is {self.architecture}"
        if made_by.heads != self.heads:
            return f"the cache holds KV heads {made_by.heads}, but this process has {self.heads}"
        if made_by.storage != self.storage:
            return f"the cache is stored as {made_by.storage}, but the model is patched for {self.storage}"
        distance = math.dist(made_by.fingerprint, self.fingerprint)
        if not distance <= _FINGERPRINT_TOLERANCE * math.hypot(*self.fingerprint):
            return "the cache was made by a model of this architecture with other weights"
        return None

    def to_json(self) -> dict[str, Any]:
        return {
            "architecture": self.architecture.to_json(),
            "heads": [self.heads.start, self.heads.stop],
            "storage": self.storage,
            "fingerprint": self.fingerprint,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Origin":
        architecture = Architecture.from_json(fields["architecture"])
        return cls(architecture, range(*fields["heads"]), fields["storage"], tuple(fields["fingerprint"]))


def sample_context(model: Any, tokens: int = _FINGERPRINT_TOKEN + 1) -> Context:
    """The model's keys and values for a fixed scatter of tokens."""
    vocabulary = model.get_input_embeddings().num_embeddings
    ids = (torch.arange(tokens, device=input_device(model)) * 7919 + 13) % vocabulary
    return record_context(model, ids[None])


def fingerprint(sample: Context) -> tuple[float, ...]:
    values = torch.stack([v[0, 0, _FINGERPRINT_TOKEN, :16].float().cpu() for _, v in sample])
    return tuple(nn.functional.normalize(values).flatten().tolist())
