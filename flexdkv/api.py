"""`patch`. It stands above the folders, since it joins the adapter to calibration."""

from pathlib import Path
from typing import Any

from flexdkv.files import PathLike
from flexdkv.hf.patching import Model, install, unwrapped
from flexdkv.hf.setup import Options, settings_for
from flexdkv.learning.library import Library
from flexdkv.methods.named import NAMED
from flexdkv.methods.seams import Codec, Selector
from flexdkv.pattern import Pattern


def patch(
    model: Model,
    pattern: Pattern | PathLike | Selector | Codec | None = None,
    *,
    budget: float | str | None = None,
    keep: float | None = None,
    kv_dtype: str | Codec | None = None,
    pin: int | None = None,
    tokenizer: Any = None,
    compile: bool = True,
) -> Model:
    """Make `model` prune and pack its KV cache. Patching again replaces the settings.

    With no arguments, a model for which a pattern ships follows that pattern. Any other model is calibrated
    when its first long prompt arrives, and takes the smallest cache that passes the calibration's check.

    Args:
        model: A transformers causal language model, perhaps inside a PEFT or `torch.compile` wrapper.
        pattern: A Pattern, a path, a Hub name, or another method's object or command-line name. Default: the
            shipped pattern, or one that `learn` made for this model, or a calibration.
        budget: A share of the dense cache's bytes such as 0.125, a size for each sequence such as "2GB", or
            "auto" for the smallest cache that passes the check. flexdkv chooses the tokens and the bits.
        keep: The share of the tokens that stays, with no rounding implied. Not with `budget`.
        kv_dtype: How the kept tokens are stored: "int8", "fp8", "int4", or a codec such as ResidualKV().
        pin: How many leading tokens are never evicted. With a budget or a calibration, the default is a chat's
            system turn, its tools and the first 128 tokens of its first message. Otherwise it is none.
        tokenizer: For calibrating and for finding a chat's turns. Default: loaded from the model's source.
        compile: False runs without generated kernels, and so without a C++ compiler.

    Returns:
        The same model.

    Raises:
        ValueError: The model is not supported, the arguments conflict, or the budget cannot be met; the
            message then names the smallest that can. The model is left as it was.

    Example:
        >>> flexdkv.patch(model, budget=0.125)
        >>> model.generate(**inputs, max_new_tokens=100)
    """
    if isinstance(pattern, str) and pattern in NAMED and not Path(pattern).exists():
        named = NAMED[pattern]
        if kv_dtype is not None and "kv_dtype" in named:
            raise ValueError(f"{pattern} has its own storage format: drop kv_dtype")
        pattern, kv_dtype = named["pattern"], named.get("kv_dtype", kv_dtype)
    options = Options(pattern, budget, keep, kv_dtype, pin, tokenizer, compile)
    install(model, settings_for(unwrapped(model), options, Library))  # all that can fail comes first
    return model
