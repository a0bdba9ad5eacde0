"""The methods that the command line offers by name, as arguments for `patch`."""

from typing import Any

from flexdkv.methods.depth import FreqDepthKV
from flexdkv.methods.residual import ResidualKV
from flexdkv.methods.seams import KeepAll
from flexdkv.methods.struct import StructKV

# A pattern of None is the user's or the shipped Distance-KV pattern.
NAMED: dict[str, dict[str, Any]] = {
    "distance-kv": {"pattern": None},
    "struct-kv": {"pattern": StructKV()},
    "struct-kv-early": {"pattern": StructKV(pivot=0.43)},
    "struct-kv-full-prefill": {"pattern": StructKV(compute=1)},
    "residual-kv": {"pattern": ResidualKV()},
    "residual-kv-compact": {"pattern": ResidualKV(full_layers=(0,), stride=80, read=0.6)},
    "freq-depth-kv": {"pattern": FreqDepthKV()},
    "freq-depth-kv-dct": {"pattern": FreqDepthKV(basis="dct")},
    **{name: {"pattern": KeepAll(), "kv_dtype": name} for name in ("int8", "fp8", "int4")},
    **{f"distance-kv-{name}": {"pattern": None, "kv_dtype": name} for name in ("int8", "fp8", "int4")},
    "distance-kv-residual": {"pattern": None, "kv_dtype": ResidualKV()},
}
