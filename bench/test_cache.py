"""Reusing a document's cache: a copy for each question, and a file."""

import copy

import pytest
import torch
from contenders import CONTENDERS
from measuring import synchronised
from shapes import LENGTHS, LONGEST, MAIN_SHAPE, load, random_context
from transformers import DynamicCache

from flexdkv import PackedCache


@pytest.mark.parametrize("contender", ["stock", "flexdkv"])
@pytest.mark.parametrize("length", [LENGTHS[MAIN_SHAPE][1], LONGEST])
@pytest.mark.parametrize("operation", ["fork", "save", "load"])
def test_cache(benchmark, tmp_path, operation, length, contender):
    model, path = load(MAIN_SHAPE), tmp_path / "cache"
    with CONTENDERS[contender](model, random_context(model, length), 1) as fresh:
        cache = fresh()
    operations = {"save": lambda: cache.save(path), "load": lambda: PackedCache.load(path)}
    if contender == "stock":  # which has no file of its own
        pairs = [(layer.keys, layer.values) for layer in cache.layers]
        operations = {"save": lambda: torch.save(pairs, path), "load": lambda: DynamicCache(torch.load(path))}
    operations["fork"] = lambda: copy.deepcopy(cache)
    operations["save"]()
    benchmark.pedantic(synchronised(operations[operation]), rounds=3)
