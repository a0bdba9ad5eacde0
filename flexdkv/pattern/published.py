"""Readers for the files that Distance-KV, DuoAttention, MoA and KVzip publish.

A reader's keyword arguments are its format's options.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flexdkv.pattern.baselines import Fields, duo_attention, kvzip, moa
from flexdkv.pattern.tables import as_table, read_object, read_pickle, read_scores

_TABLE_SUFFIXES = (".tsv", ".csv", ".txt")
_PICKLE_SUFFIXES = (".pt", ".pth")
SUFFIXES = (*_TABLE_SUFFIXES, *_PICKLE_SUFFIXES, ".json")


def reader_for(paths: list[Path]) -> Callable[..., Fields] | None:
    """The reader for one file, or for the several files of KVzip scores that one model has; None for ours."""
    path, suffix = paths[0], paths[0].suffix.lower()
    reader = None
    if suffix in _PICKLE_SUFFIXES:
        contents = {path: read_pickle(path) for path in paths}
        if not any(isinstance(content, dict) for content in contents.values()):
            return partial(_kvzip, contents)
        reader = partial(_distance_kv, path, contents[path])
    elif suffix in _TABLE_SUFFIXES:
        reader = partial(_duo_attention, path)
    elif suffix == ".json":
        reader = partial(_moa, path)
    if len(paths) > 1:
        raise ValueError(f"name one of these files: {', '.join(map(str, paths))}")
    return reader


def merge_query_heads(bits: Tensor, kv_heads: int) -> Tensor:
    """From one row per query head to one per KV head, which stores what any head of its group keeps."""
    if not isinstance(kv_heads, int) or kv_heads < 1 or bits.shape[1] % kv_heads:
        raise ValueError(f"the file's {bits.shape[1]} query heads cannot share {kv_heads!r} KV heads")
    return bits.unflatten(1, (kv_heads, -1)).any(2)


def _distance_kv(path: Path, content: dict[str, Any], *, kv_heads: int | None = None) -> Fields:
    if "pattern" not in content:
        raise ValueError(f"{path} is not a Distance-KV file: it has no `pattern` entry")
    bits = as_table(content["pattern"], f"`pattern` in {path}", "layers, query heads, bins")
    if kv_heads is None:
        raise ValueError(
            f"{path} does not say how many KV heads its model has: give kv_heads (8 for Llama-3.1-8B, "
            "4 for Qwen2.5-7B, 32 for Llama-2-7B-32K), or pass the path to `patch`"
        )
    if not ((bits == 0) | (bits == 1)).all():
        raise ValueError(f"`pattern` in {path} must hold only 0 and 1")
    info = {"method": "Distance-KV", "query_heads": bits.shape[1]}
    return {"bits": merge_query_heads(bits, kv_heads), "info": info}


def _duo_attention(
    path: Path, *, sparsity: float = 0.5, sink: int | None = None, recent: int | None = None
) -> Fields:
    config = path.with_name("config.json")
    trained = read_object(config) if config.is_file() else {}
    sink = trained.get("sink_size", 128) if sink is None else sink
    recent = trained.get("recent_size", 256) if recent is None else recent
    info = {"method": "DuoAttention", "sparsity": sparsity}
    return duo_attention(read_scores(path), sparsity, sink, recent) | {"info": info}


def _moa(path: Path, *, length: int = 8192, kv_heads: int | None = None) -> Fields:
    content = read_object(path)
    if not {"alphas", "betas"} <= content.keys():
        raise ValueError(f"{path} is not a MoA file: it needs `alphas` and `betas`")
    alphas, betas = (
        as_table(content[name], f"`{name}` in {path}", "layers, query heads") for name in ("alphas", "betas")
    )
    if alphas.shape != betas.shape:
        raise ValueError(f"{path} has {list(alphas.shape)} alphas but {list(betas.shape)} betas")
    info = {"method": "MoA", "length": length, "query_heads": alphas.shape[1]}
    fields: Fields = moa(alphas, betas, length) | {"info": info}
    return fields if kv_heads is None else fields | {"bits": merge_query_heads(fields["bits"], kv_heads)}


def _kvzip(contents: dict[Path, Any], *, ratio: float = 0.6, sink: int = 64) -> Fields:
    tables = [as_table(content, str(path), "layers, KV heads") for path, content in contents.items()]
    models = sorted({path.stem.rsplit("-", 2)[0] for path in contents})  # <model>-<data set>-<index>.pt
    if len(models) > 1 or len({table.shape for table in tables}) > 1:
        example = next(iter(contents)).with_name(f"{models[0]}-*.pt")
        raise ValueError(f"these scores are for several models ({', '.join(models)}): name one, as {example}")
    return kvzip(torch.stack(tables).amax(0), ratio, sink) | {"info": {"method": "KVzip-CI", "ratio": ratio}}
