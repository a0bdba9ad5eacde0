"""The calls that a patched model refuses, each with its reason."""

from typing import Any

import numpy as np
from torch import Tensor

from flexdkv.hf.cache import PackedCache
from flexdkv.hf.routing import find_decoder


def check_call(decoder: Any, inputs: Tensor, mask: Any, kwargs: dict[str, Any]) -> None:
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        raise ValueError(
            "a pruned cache takes only a 2-D attention mask; for a custom mask pass use_cache=False"
        )
    if kwargs.get("output_attentions", decoder.config.output_attentions):
        raise ValueError(
            "FlexAttention returns no attention weights; for output_attentions pass use_cache=False"
        )
    if kwargs.get("is_causal") is False:
        raise ValueError("a pruned cache needs causal attention; for is_causal=False pass use_cache=False")
    if not inputs.numel():
        raise ValueError("the input has no tokens")


def real_tokens(cache: PackedCache, inputs: Tensor, mask: Tensor | None, *, checks_past: bool) -> np.ndarray:
    """Bool [B, T]: which inputs are not padding. Refuses inputs that do not continue the cache."""
    (size, length), seen = inputs.shape[:2], cache.get_seq_length()
    if cache.batch is not None and cache.batch_size != size:
        raise ValueError(f"the cache holds {cache.batch_size} sequences, but the input has {size}")
    if mask is None:
        return np.ones((size, length), bool)
    if mask.shape != (size, seen + length):
        raise ValueError(
            f"attention_mask must cover the {seen} cached and {length} new tokens of {size} sequences, "
            f"but has shape {list(mask.shape)}"
        )
    real = mask[:, seen:].bool().cpu().numpy().copy()
    if not seen and not real.any(1).all():
        raise ValueError("a sequence holds nothing but padding")
    if (
        checks_past
        and cache.batch
        and mask[:, :seen].count_nonzero(1).tolist() != cache.batch.lengths.tolist()
    ):
        raise ValueError(
            "attention_mask marks other padding than it did when these tokens were cached: pass a mask to both "
            "prefill and generate, which otherwise takes pad tokens for padding"
        )
    return real


def refuse_all_logits(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Where a selector shortens the prefill, only the last token is sure to reach the head."""
    cache, kept = kwargs.get("cache", kwargs.get("past_key_values")), kwargs.get("logits_to_keep")
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    inputs = next((x for x in given if x is not None), None)
    if inputs is None or not find_decoder(model).flexdkv.runner.settings.selector.shortens(inputs.shape[1]):
        return
    if cache is None and kwargs.get("use_cache") is False:
        return
    if cache is not None and (cache.get_seq_length() or getattr(cache, "request", None)):
        return
    if kwargs.get("labels") is not None or not isinstance(kept, int) or kept != 1:
        raise ValueError(
            "this method shortens the prefill, so it has no logits for every position: pass "
            "logits_to_keep=1, or use_cache=False for a dense pass"
        )


def refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError("gradients do not flow through a PackedCache: train with use_cache=False")
