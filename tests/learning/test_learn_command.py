import subprocess
import sys

import pytest
import torch
from learning_kit import SMALL, SMALL_PAPER, learner_model, tiny_tokenizer
from torch.testing import assert_close

from flexdkv import Pattern
from flexdkv.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny"
    learner_model().save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return path


def arguments(folder, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (options | {"held_out": 2}).items()]
    return ["learn", str(folder), "--device=cpu", *flags]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        monkeypatch.setattr(sys, "argv", ["flexdkv", *argv])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    return run


def test_learning_on_own_files(run, folder, tmp_path):
    for name, start in (("a.txt", 0), ("b.txt", 100)):  # neither is long enough alone
        (tmp_path / name).write_text(" ".join(map(str, range(start, start + 130))))
    code, shown = run(*arguments(folder, SMALL), "--text", "a.txt", "b.txt")
    assert code == 0
    for expected in (
        "Learning 12/12",
        "KL to dense",
        "the dense model answers only",
        "Wrote tiny.safetensors",
    ):
        assert expected in shown
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "b.txt", "tiny.safetensors"]
    assert Pattern.load("tiny.safetensors").info["command"].endswith("--text a.txt b.txt")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--out=old"], "old exists"),
        (["--out=old", "--overwrite"], "is not a flexdkv pattern"),
        (["--out=."], "is a folder"),
        (["--out=missing/p"], "cannot write missing/p"),
        (["--text=missing.txt"], "missing.txt"),
        (["old"], "documents follow --text"),
    ],
)
def test_bad_paths_are_refused_before_the_model_loads(run, tmp_path, extra, message):
    (tmp_path / "old").write_text("precious")
    (tmp_path / "config.json").write_text("would fail to load")
    code, shown = run("learn", ".", *extra)
    assert code == 1 and message in shown
    assert (tmp_path / "old").read_text() == "precious"


def test_a_models_weights_are_never_replaced(run, tmp_path, monkeypatch):
    learner_model().save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path / "model")
    weights = (tmp_path / "model" / "model.safetensors").read_bytes()
    for command in (
        ["learn", "."],
        ["learn", ".", "--overwrite"],
        ["fit-codec", ".", "model.safetensors", "--overwrite"],
        ["convert", "SmolLM2-135M-Instruct", "model.safetensors", "--overwrite"],
        ["ask", "config.json", "Who?", "--model", ".", "--cache", "model.safetensors"],
    ):
        code, shown = run(*command)
        assert code == 1 and "is not a flexdkv" in shown and "--overwrite" not in shown
    assert (tmp_path / "model" / "model.safetensors").read_bytes() == weights


def test_an_error_is_one_harmless_line(run):
    assert run("show", "a\x1b[2J\nb")[1] == "flexdkv: no pattern file at a\\x1b[2J b\n"


def test_two_processes_match_one(run, folder, tmp_path):
    requests = {"default": SMALL | {"batch": 2}, "paper": SMALL_PAPER | {"steps": 3}}
    calls = [[*arguments(folder, options), f"--out={name}.two"] for name, options in requests.items()]
    # One launch serves both recipes, since starting the processes takes longer than the learning.
    (tmp_path / "both.py").write_text(
        f"from flexdkv.cli import app\nfor call in {calls!r}:\n    app(call, standalone_mode=False)\n"
    )
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launch, "both.py"], check=True, timeout=600)
    for name, options in requests.items():
        assert run(*arguments(folder, options), f"--out={name}.one")[0] == 0
        one, two = Pattern.load(f"{name}.one"), Pattern.load(f"{name}.two")
        assert_close((two.scores, two.retrieval), (one.scores, one.retrieval), atol=1e-4, rtol=0)
        assert torch.equal(two.bits, one.bits)
        assert two.info["prefills"] == one.info["prefills"]
        for row, expected in zip(two.info["held_out"], one.info["held_out"], strict=True):
            assert row == pytest.approx(expected, abs=1e-4)
