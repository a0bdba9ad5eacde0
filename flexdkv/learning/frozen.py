"""A model as learning and calibrating need it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def require_output_layer(model: Any) -> None:
    if model.get_output_embeddings() is None:
        raise ValueError(f"{type(model).__name__} has no output layer: load it with AutoModelForCausalLM")


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No dropout and no weight gradients, whatever mode the caller is in."""
    training = [module for module in model.modules() if module.training]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        model.eval().requires_grad_(False)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for module in training:
            module.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)
