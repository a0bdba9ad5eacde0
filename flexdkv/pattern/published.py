"""Readers for the files that Distance-KV, DuoAttention, MoA and KVzip publish.

A reader's keyword arguments are its format's options.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from flexdkv.pattern import baselines
from flexdkv.pattern.rule import Pattern
from flexdkv.pattern.tables import as_table, read_object, read_pickle, read_scores

TABLE_SUFFIXES = (".tsv", ".csv", ".txt")
PICKLE_SUFFIXES = (".pt", ".pth")


def reader_for(paths: list[Path]) -> Callable[..., Pattern]:
    """The reader for one file, or for the several files of KVzip scores that one model has."""
    path, suffix = paths[0], paths[0].suffix.lower()
    if suffix in PICKLE_SUFFIXES:
        contents = {path: read_pickle(path) for path in paths}
        if not any(isinstance(content, dict) for content in contents.values()):
            return partial(_kvzip, contents)
        reader = partial(_distance_kv, path, contents[path])
    elif suffix in TABLE_SUFFIXES:
        reader = partial(_duo_attention, path)
    else:
        reader = partial(_moa, path)
    if len(paths) > 1:
        raise ValueError(f"name one of these files: {', '.join(map(str, paths))}")
    return reader


def merge_query_heads(pattern: Pattern, kv_heads: int) -> Pattern:
    """From one row per query head to one per KV head, which stores what any head of its group keeps."""
    if not isinstance(kv_heads, int) or kv_heads < 1 or pattern.kv_heads % kv_heads:
        raise ValueError(f"the file's {pattern.kv_heads} query heads cannot share {kv_heads!r} KV heads")
    return replace(pattern, bits=pattern.bits.unflatten(1, (kv_heads, -1)).any(2))


def _distance_kv(path: Path, content: dict[str, Any], *, kv_heads: int | None = None) -> Pattern:
    if "pattern" not in content:
        raise ValueError(f"{path} is not a Distance-KV file: it has no `pattern` entry")
    bits = as_table(content["pattern"], f"`pattern` in {path}", "layers, query heads, bins")
    if kv_heads is None:
        raise ValueError(
            f"{path} does not say how many KV heads its model has: give kv_heads (8 for Llama-3.1-8B, "
            "4 for Qwen2.5-7B, 32 for Llama-2-7B-32K), or pass the path to `patch`"
        )
    pattern = Pattern(bits, info={"method": "Distance-KV", "query_heads": bits.shape[1]})
    return merge_query_heads(pattern, kv_heads)


def _duo_attention(
    path: Path, *, sparsity: float = 0.5, sink: int | None = None, recent: int | None = None
) -> Pattern:
    config = path.with_name("config.json")
    trained = read_object(config) if config.is_file() else {}
    sink = trained.get("sink_size", 128) if sink is None else sink
    recent = trained.get("recent_size", 256) if recent is None else recent
    pattern = baselines.duo_attention(read_scores(path), sparsity, sink, recent)
    return replace(pattern, info={"method": "DuoAttention", "sparsity": sparsity})


def _moa(path: Path, *, length: int = 8192, kv_heads: int | None = None) -> Pattern:
    content = read_object(path)
    if not {"alphas", "betas"} <= content.keys():
        raise ValueError(f"{path} is not a MoA file: it needs `alphas` and `betas`")
    alphas, betas = (
        as_table(content[name], f"`{name}` in {path}", "layers, query heads") for name in ("alphas", "betas")
    )
    if alphas.shape != betas.shape:
        raise ValueError(f"{path} has {list(alphas.shape)} alphas but {list(betas.shape)} betas")
    info = {"method": "MoA", "length": length, "query_heads": alphas.shape[1]}
    pattern = replace(baselines.moa(alphas, betas, length), info=info)
    return pattern if kv_heads is None else merge_query_heads(pattern, kv_heads)


def _kvzip(contents: dict[Path, Any], *, ratio: float = 0.6, sink: int = 64) -> Pattern:
    tables = [as_table(content, str(path), "layers, KV heads") for path, content in contents.items()]
    models = sorted({path.stem.rsplit("-", 2)[0] for path in contents})  # <model>-<data set>-<index>.pt
    if len(models) > 1 or len({table.shape for table in tables}) > 1:
        example = next(iter(contents)).with_name(f"{models[0]}-*.pt")
        raise ValueError(f"these scores are for several models ({', '.join(models)}): name one, as {example}")
    pattern = baselines.kvzip(torch.stack(tables).amax(0), ratio, sink)
    return replace(pattern, info={"method": "KVzip-CI", "ratio": ratio})
