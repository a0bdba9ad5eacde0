"""Keys that tell whether saved work was done with the same model and inputs."""

import hashlib
import json
from typing import Any

import torch

from flexdkv.pattern import Pattern


def digest(*parts: Any) -> str:
    """Of plain values, tensors and patterns by their contents, and of anything else by its repr."""

    def contents(value: Any) -> Any:
        if isinstance(value, Pattern):
            return [value.block, value.sink, value.recent, value.bits]
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()
            return [str(value.dtype), value.shape, hashlib.sha256(data).hexdigest()]
        return repr(value)

    return hashlib.sha256(json.dumps(parts, default=contents).encode()).hexdigest()[:24]


def model_digest(model: Any) -> str:
    """Of the configuration and a scatter of every weight, so that a fine-tuned copy is another model."""
    weights = [
        weight.flatten()[:: weight.numel() // 64 + 1] for weight in model.parameters() if not weight.is_meta
    ]
    return digest(model.config.to_json_string(), weights)
