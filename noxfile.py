"""`nox` lints and tests; the sessions `cuda`, `bench` and `wheel` run on request."""

import os
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["check"]
nox.options.reuse_existing_virtualenvs = True

# Such as "torch==2.11.0". Left to itself, pip takes the newest release.
TORCH = os.environ.get("FLEXDKV_TORCH", "torch")


def install(session):
    session.install(TORCH)
    session.install("-e", ".[dev,eval]")


@nox.session
def check(session):
    """ruff, mypy and the tests, in one environment. Arguments go to pytest."""
    install(session)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    # Tests are mostly compilation, which uses one core, so run a process on each.
    threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    session.run(
        "pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *session.posargs, env=threads
    )


@nox.session
def cuda(session):
    """Builds the CUDA kernels for four cards, and interprets them. Needs no GPU. Arguments go to pytest."""
    session.install("torch==2.13.0", "triton==3.7.1")  # the fake card patches private parts of both
    session.install("-e", ".[dev]")
    for interpret in "01":  # Triton reads this once, on import
        env = {"TRITON_INTERPRET": interpret, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        session.run("pytest", "tests/cuda", "-n2", "--dist=worksteal", *session.posargs, env=env)


def build_llama_cpp(session):
    """For this very CPU, in an environment of its own. The benchmark reads this release's saved state."""
    peer = Path(session.cache_dir).absolute() / "llama-cpp"
    session.run("python", "-m", "venv", peer)
    (settings := peer / "settings.cmake").write_text("set(LLAMA_BUILD_COMMON OFF)\n")
    cmake = f"-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE={settings}"
    packages = "llama-cpp-python==0.3.38", "gguf", "huggingface_hub", "safetensors", "ml_dtypes"
    options = "--quiet", "--no-cache-dir", "--no-binary=llama-cpp-python"
    session.run(
        peer / "bin" / "pip", "install", *options, *packages, env={"CMAKE_ARGS": cmake}, external=True
    )
    return peer / "bin" / "python"


@nox.session
def bench(session):
    """Writes .benchmarks/results.json and .benchmarks/decode.png. Arguments go to pytest."""
    install(session)
    peer = Path(session.cache_dir) / "kvpress"
    session.run("python", "-m", "venv", peer)
    for package in (TORCH, "kvpress"):
        session.run(peer / "bin" / "pip", "install", "--quiet", package, external=True)
    results = Path(".benchmarks/results.json")
    results.parent.mkdir(exist_ok=True)
    environment = {
        "KVPRESS_PYTHON": str(peer.absolute() / "bin" / "python"),
        "LLAMA_CPP_PYTHON": str(build_llama_cpp(session)),
    }
    session.run(
        "pytest",
        "bench",
        f"--benchmark-json={results}",
        "--benchmark-quiet",
        *session.posargs,
        env=environment,
    )
    session.run("python", "bench/report.py", results, results.with_name("decode.png"))


@nox.session(reuse_venv=False)
def wheel(session):
    """The README's question, asked outside the checkout, from a built wheel and from a git URL."""
    root = Path.cwd()
    session.install(TORCH, "build")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--outdir", folder, root, silent=True)
        for source in (next(Path(folder).glob("*.whl")), f"git+{root.as_uri()}"):
            session.install(source)
            question = "What is the code for the fuel store?"
            answer = session.run("flexdkv", "ask", root / "examples" / "logbook.txt", question, silent=True)
            session.log(answer)
            if "7294" not in answer:
                session.error("wrong answer")
            session.run("pip", "uninstall", "--yes", "--quiet", "flexdkv")
