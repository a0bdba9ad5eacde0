"""Whole `generate` calls from a prompt: prefill, packing, peak memory, each method, peers and cold start."""

import os
import sys
from pathlib import Path

import pytest
from measuring import synchronised
from shapes import (
    KEEP,
    LENGTHS,
    LONGEST,
    MAIN_SHAPE,
    NEW_TOKENS,
    ON_GPU,
    SMALL_MODEL,
    load,
    pattern_of,
    random_context,
)
from timing import time_program

import flexdkv
from flexdkv.evaluation.packing import pack_context

HERE = Path(__file__).parent
METHOD_LENGTH = LONGEST if ON_GPU else 8000
METHODS = [
    *("stock", "distance-kv", "struct-kv", "struct-kv-early", "residual-kv", "residual-kv-compact"),
    *("freq-depth-kv", "int8", "int4", "distance-kv-residual"),
]


def time_prompt(benchmark, shape, method, length):
    time_program(benchmark, [sys.executable, HERE / "one_prompt.py", shape, method, length])


@pytest.mark.parametrize("method", ["stock", "distance-kv"])
@pytest.mark.parametrize(
    ("shape", "length"), [(shape, n) for shape, own in LENGTHS.items() for n in (*own[:2], own[-1])]
)
def test_prefill(benchmark, shape, length, method):
    time_prompt(benchmark, shape, method, length)


@pytest.mark.parametrize("method", METHODS)
def test_method(benchmark, method):
    time_prompt(benchmark, MAIN_SHAPE, method, METHOD_LENGTH)


@pytest.mark.parametrize("length", LENGTHS[MAIN_SHAPE])
def test_packing(benchmark, length):
    model = load(MAIN_SHAPE)
    context, pattern = random_context(model, length), pattern_of(model)
    flexdkv.patch(model, pattern)
    benchmark.pedantic(synchronised(pack_context), (model, context, [pattern]), rounds=5, warmup_rounds=1)
    flexdkv.unpatch(model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.skipif(ON_GPU or "KVPRESS_PYTHON" not in os.environ, reason="nox -s bench installs kvpress")
def test_kvpress(benchmark, dtype):
    arguments = SMALL_MODEL, dtype, LONGEST, KEEP, NEW_TOKENS
    time_program(benchmark, [os.environ["KVPRESS_PYTHON"], HERE / "kvpress_peer.py", *arguments])


@pytest.fixture(scope="module")
def compiler_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.mark.parametrize("start", ["cold", "from-disk"])
def test_first_use(benchmark, start, compiler_cache):
    folders = {"TORCHINDUCTOR_CACHE_DIR": str(compiler_cache), "TMPDIR": str(compiler_cache)}
    time_program(benchmark, [sys.executable, HERE / "first_use.py"], folders)
