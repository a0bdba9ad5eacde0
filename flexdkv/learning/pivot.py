"""Fixes StructKV's pivot for a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flexdkv.attention.dense import Scoring, causal_attention
from flexdkv.hf.routing import run_decoder
from flexdkv.hf.support import input_device, inspect_model
from flexdkv.methods.seams import LayerPrompt
from flexdkv.methods.struct import StructKV


@torch.no_grad()
def calibrate_pivot(model: Any, prompts: Sequence[Tensor], method: StructKV | None = None) -> StructKV:
    """`method` with the lower median of the pivots that dense passes over `prompts`, each [1, T], give."""
    architecture, method = inspect_model(model), method or StructKV()
    replace(method, pivot="auto").for_model(
        architecture, range(architecture.kv_heads)
    )  # refuses what cannot work
    if not prompts:
        raise ValueError("calibration needs at least one prompt")

    def preview(ids: Tensor, visit: Callable[[int, LayerPrompt], None], layers: int) -> None:
        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            visit(0, LayerPrompt(module.layer_idx, q[0], k[0], v[0], scoring))
            return causal_attention(q, k, v, scoring)

        run_decoder(model, ids.to(input_device(model)), attend)

    return replace(
        method, pivot=method.find_pivot(architecture.layers, [partial(preview, ids) for ids in prompts])
    )
