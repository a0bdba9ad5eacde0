"""Whole `generate` calls from a prompt: prefill, packing, peak memory, each method, peers and cold start."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from contenders import cache_bytes
from measuring import Stopwatch, peak_memory, synchronised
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
    prompt,
    random_context,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

import flexdkv
from flexdkv.evaluation.packing import pack_context
from flexdkv.methods.named import NAMED

HERE = Path(__file__).parent
METHOD_LENGTH = LONGEST if ON_GPU else 8000
METHODS = {
    "stock": None,
    **{
        name: NAMED[name]
        for name in (
            "distance-kv",
            "struct-kv",
            "struct-kv-early",
            "residual-kv",
            "residual-kv-compact",
            "int8",
            "int4",
            "distance-kv-residual",
        )
    },
    "freq-depth-kv": NAMED["freq-depth-kv"] | {"keep": 0.25},
}


def time_prompt(benchmark, model, arguments, length):
    """One call, since a long prefill is slow and steady. `arguments` are `patch`'s; None is the stock model."""
    stopwatch, figures = Stopwatch(), benchmark.extra_info
    if arguments is not None:
        flexdkv.patch(model, **arguments | {"pattern": arguments["pattern"] or pattern_of(model)})
    # The fastest dense prefill, for the stock model too.
    fastest = (
        sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], True)
        if ON_GPU
        else nullcontext()
    )
    try:
        with fastest:
            model.generate(prompt(min(length, 8192 if ON_GPU else 1100)), max_new_tokens=3)  # compiles
            options = {"max_new_tokens": NEW_TOKENS, "streamer": stopwatch, "return_dict_in_generate": True}
            with peak_memory(figures):
                output = benchmark.pedantic(synchronised(model.generate), (prompt(length),), options)
    finally:
        flexdkv.unpatch(model)
    figures |= stopwatch.figures() | {"cache_mb": cache_bytes(output.cache) / 1e6}


@pytest.mark.parametrize("contender", ["stock", "flexdkv"])
@pytest.mark.parametrize(
    ("shape", "length"), [(shape, n) for shape, own in LENGTHS.items() for n in (own[1], own[-1])]
)
def test_prefill(benchmark, shape, length, contender):
    time_prompt(benchmark, load(shape), None if contender == "stock" else {"pattern": None}, length)


@pytest.mark.parametrize("method", METHODS)
def test_method(benchmark, method):
    time_prompt(benchmark, load(MAIN_SHAPE), METHODS[method], METHOD_LENGTH)


@pytest.mark.parametrize("length", LENGTHS[MAIN_SHAPE])
def test_packing(benchmark, length):
    model = load(MAIN_SHAPE)
    context, pattern = random_context(model, length), pattern_of(model)
    flexdkv.patch(model, pattern)
    benchmark.pedantic(synchronised(pack_context), (model, context, [pattern]), rounds=5, warmup_rounds=1)
    flexdkv.unpatch(model)


def time_program(benchmark, command, environment=None):
    """A program that prints its figures as JSON."""
    options = {"env": os.environ | (environment or {}), "stdout": subprocess.PIPE, "check": True}
    result = benchmark.pedantic(subprocess.run, ([str(part) for part in command],), options)
    benchmark.extra_info |= json.loads(result.stdout.splitlines()[-1])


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
    load.cache_clear()  # a GPU has room for one model
    folders = {"TORCHINDUCTOR_CACHE_DIR": str(compiler_cache), "TMPDIR": str(compiler_cache)}
    time_program(benchmark, [sys.executable, HERE / "first_use.py"], folders)
