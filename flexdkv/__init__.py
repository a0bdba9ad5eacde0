"""Smaller KV caches and faster decoding for transformers models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flexdkv.api import patch
    from flexdkv.hf.cache import PackedCache
    from flexdkv.hf.patching import prefill, unpatch
    from flexdkv.learning import calibrate, learn
    from flexdkv.methods.depth import FreqDepthKV
    from flexdkv.methods.residual import ResidualKV
    from flexdkv.methods.seams import Codec, KeepAll, Selector
    from flexdkv.methods.struct import StructKV
    from flexdkv.pattern import Pattern

__all__ = [
    "Codec",
    "FreqDepthKV",
    "KeepAll",
    "PackedCache",
    "Pattern",
    "ResidualKV",
    "Selector",
    "StructKV",
    "calibrate",
    "learn",
    "patch",
    "prefill",
    "unpatch",
]

# Resolved on first use, so that `flexdkv --help` does not wait for torch.
_HOMES = {
    "Codec": "flexdkv.methods.seams",
    "FreqDepthKV": "flexdkv.methods.depth",
    "KeepAll": "flexdkv.methods.seams",
    "ResidualKV": "flexdkv.methods.residual",
    "Selector": "flexdkv.methods.seams",
    "StructKV": "flexdkv.methods.struct",
    "PackedCache": "flexdkv.hf.cache",
    "Pattern": "flexdkv.pattern",
    "calibrate": "flexdkv.learning",
    "learn": "flexdkv.learning",
    "patch": "flexdkv.api",
    "prefill": "flexdkv.hf.patching",
    "unpatch": "flexdkv.hf.patching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flexdkv' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
