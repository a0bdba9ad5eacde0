"""Smaller KV caches and faster decoding for transformers models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flexdkv.hf.cache import PackedCache
    from flexdkv.hf.patching import patch, prefill, unpatch
    from flexdkv.learning import learn
    from flexdkv.pattern import Pattern

__all__ = ["PackedCache", "Pattern", "learn", "patch", "prefill", "unpatch"]

# Resolved on first use, so that `flexdkv --help` does not wait for torch.
_HOMES = {
    "PackedCache": "flexdkv.hf.cache",
    "Pattern": "flexdkv.pattern",
    "learn": "flexdkv.learning",
    "patch": "flexdkv.hf.patching",
    "prefill": "flexdkv.hf.patching",
    "unpatch": "flexdkv.hf.patching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flexdkv' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
