"""Each command from start to exit, with the model and the kernels already on disk."""

import subprocess
import sys
from pathlib import Path

import pytest
from shapes import ON_GPU, SMALL_MODEL

HERE = Path(__file__).parent
LOGBOOK = HERE.parent / "examples" / "logbook.txt"
FLEXDKV = [sys.executable, "-m", "flexdkv"]
QUESTIONS = ["Describe the weather in detail.", "Retell the log at length.", "What work did the keeper do?"]
NEW_TOKENS = 64
COMMANDS = {
    "help": "--help",
    "show": f"show {SMALL_MODEL}",
    "convert": f"convert {SMALL_MODEL} out.safetensors --keep 0.3",
    "eval": f"eval {SMALL_MODEL} --length 2048 --samples 1",
    "learn": f"learn {SMALL_MODEL} --length 1024 --documents 1 --steps 20 --held-out 1",
    "fit-codec": f"fit-codec {SMALL_MODEL} out.safetensors --samples 2",
}

pytestmark = pytest.mark.skipif(ON_GPU, reason="the GPU benchmarks need no download")


def time_command(benchmark, command, folders):
    def run():
        subprocess.run(list(map(str, command)), cwd=folders.mktemp("run"), check=True, capture_output=True)

    benchmark.pedantic(run, warmup_rounds=1)


@pytest.mark.parametrize("contender", ["stock", "flexdkv"])
@pytest.mark.parametrize(("characters", "questions"), [(1500, 1), (None, 1), (None, 3)])
def test_ask(benchmark, tmp_path, tmp_path_factory, characters, questions, contender):
    file, asked = tmp_path / "log.txt", QUESTIONS[:questions]
    file.write_text(LOGBOOK.read_text()[:characters])
    command = [*FLEXDKV, "ask", file, *asked, "--max-new-tokens", NEW_TOKENS]
    if contender == "stock":
        command = [sys.executable, HERE / "stock_ask.py", SMALL_MODEL, file, NEW_TOKENS, *asked]
    time_command(benchmark, command, tmp_path_factory)


@pytest.mark.parametrize("name", COMMANDS)
def test_command(benchmark, tmp_path_factory, name):
    time_command(benchmark, [*FLEXDKV, *COMMANDS[name].split()], tmp_path_factory)
