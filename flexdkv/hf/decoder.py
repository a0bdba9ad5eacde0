"""A transformers decoder, as the runner sees it."""

from typing import Any

import torch
from torch import Tensor

from flexdkv.engine.tokens import RunLayer
from flexdkv.hf.private import stock
from flexdkv.hf.routing import no_mask
from flexdkv.hf.watch import foreign_hooks
from flexdkv.identity import model_identity


class DecoderCall:
    """One call of the decoder. `kwargs` are its arguments besides the tokens and the cache."""

    def __init__(self, decoder: Any, kwargs: dict[str, Any], memo: dict[str, Any]) -> None:
        self.decoder, self.kwargs, self._memo = decoder, kwargs, memo  # `memo` lasts for one `generate` call

    def run(self, inputs: Tensor, position_ids: Tensor | None, positions: Tensor, run_layer: RunLayer) -> Any:
        """With no cache or mask of the model's own."""
        position_ids = positions.clamp(min=0) if position_ids is None else position_ids
        if position_ids.ndim == 2:  # one dtype and memory layout, whoever made them
            position_ids = (
                position_ids.expand(len(inputs), -1).long().clone(memory_format=torch.contiguous_format)
            )
        return stock(self.decoder, "forward")(
            **{"input_ids" if inputs.ndim == 2 else "inputs_embeds": inputs},
            attention_mask=no_mask(inputs.device),
            position_ids=position_ids,
            use_cache=False,
            return_dict=True,
            flexdkv_run_layer=run_layer,
            **self.kwargs,
        )

    def identity(self) -> str:
        is_training = self.decoder.training and torch.is_grad_enabled()  # so its weights change at every step
        return "" if is_training else model_identity(self.decoder)

    def may_split(self, *, despite_observers: bool = False, rows: bool = False) -> bool:
        """Wrappers such as PEFT's pass values for each token or row through hooks, where we cannot cut them.

        Tokens are split inside each layer, and `rows` before the decoder.
        """
        key = f"split {despite_observers} {rows}"
        if key not in self._memo:
            outside = {self.decoder} if rows else set(self.decoder.layers)
            modules = [
                x for x in (self.decoder if rows else self.decoder.layers).modules() if x not in outside
            ]
            self._memo[key] = not any(
                injects or not despite_observers for x in modules for injects in foreign_hooks(x)
            )
        return self._memo[key] and not any(isinstance(x, Tensor | list | tuple) for x in self.kwargs.values())

    def signature(self) -> object | None:
        if self.decoder.config.output_hidden_states or any(
            x is not None and x is not False for x in self.kwargs.values()
        ):
            return None
        if "signature" not in self._memo:
            self._memo["signature"] = self.decoder.flexdkv.watch.signature(self.decoder)
        signature = self._memo["signature"]
        return signature and (signature, torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu"))
