"""Decoding beside llama.cpp at the fastest of its settings, with weights of the same width."""

import os
from pathlib import Path

import pytest
from shapes import CPU_MODELS, NEW_TOKENS, ON_GPU, load
from timing import time_generate, time_program

PEER = os.environ.get("LLAMA_CPP_PYTHON")
pytestmark = pytest.mark.skipif(ON_GPU, reason="the CPU's peer")


@pytest.mark.parametrize("contender", ["llama.cpp", "compiled-dense", "flexdkv", "flexdkv-int4"])
@pytest.mark.parametrize(
    ("model", "length", "batch", "bits"),
    [
        ("smollm2-135m", 7168, 1, 16),
        ("smollm2-135m", 7168, 1, 8),
        ("smollm2-135m", 4096, 8, 16),
        ("granite-350m", 32_000, 1, 16),
        ("smollm2-1.7b", 7168, 1, 16),
    ],
)
def test_beside_llama_cpp(benchmark, model, length, batch, bits, contender):
    if contender != "llama.cpp":
        loaded = load(f"{model}-bfloat16", "int8" if bits == 8 else None)
        return time_generate(benchmark, loaded, contender, length, batch=batch, kept_at=length)
    if PEER is None:
        pytest.skip("nox -s bench builds llama.cpp")
    sizes = ["--tokens", length, "--batch", batch, "--weights", bits, "--new-tokens", NEW_TOKENS]
    more = os.environ.get("LLAMA_CPP_ARGUMENTS", "").split()  # such as --settings, to time fewer
    time_program(
        benchmark, [PEER, Path(__file__).with_name("llama_cpp_peer.py"), CPU_MODELS[model], *sizes, *more]
    )
