from dataclasses import replace

import pytest
import torch
from matplotlib.image import imread
from tiny import random_pattern
from typer.testing import CliRunner

from flexdkv import Pattern
from flexdkv.architecture import Architecture
from flexdkv.cli import app
from flexdkv.pattern.pictures import retention_figure


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_convert_writes_a_file_that_serves_other_budgets(tmp_path):
    table, out = tmp_path / "heads.tsv", tmp_path / "duo.safetensors"
    table.write_text("0.9\t0.1\n0.4\t1.0\n")
    run("convert", table, out, "--sparsity", 0.75, "--sink", 64)
    pattern = Pattern.load(out)
    assert (pattern.sink, pattern.bits.flatten().tolist()) == (64, [False, False, False, True])
    assert pattern.at(0.8).bits.flatten().tolist() == [True, False, True, True]
    with pytest.raises(ValueError, match=r"must be a \.safetensors file"):
        run("convert", table, table)


def test_convert_replaces_another_file_only_when_told_to(tmp_path):
    table, out = tmp_path / "heads.tsv", tmp_path / "learned.safetensors"
    table.write_text("0.9\t0.1\n")
    random_pattern().save(out)
    with pytest.raises(ValueError, match="--overwrite"):
        run("convert", table, out)
    run("convert", out, out)
    assert torch.equal(Pattern.load(out).bits, random_pattern().bits)
    run("convert", table, out, "--overwrite")
    assert Pattern.load(out).layers == 1


def test_show_gives_cache_sizes_and_leaves_text_as_text(tmp_path):
    name = r"[bold]$\broken{$"
    pattern = Pattern(
        torch.tensor([[[1, 0], [0, 0]]]),
        *(1024, 1024, 1024),
        retrieval=torch.rand(1, 4, 2),
        architecture=Architecture("llama", 4, 2, 256, (None,)),
        info={"model": name, "held_out": [{"keep": 0.25, "accuracy": 0.5}]},
    )
    pattern.save(tmp_path / "p.safetensors")
    text = run("show", tmp_path / "p.safetensors", "--tokens", 4096, "--pictures", tmp_path / "new")
    lines = [line.split() for line in text.splitlines()]
    assert ["4,096", "8.0", "5.0", "62.5%"] in lines  # 1 KiB a token and head
    assert ["model", name] in lines
    for picture in ("pattern.png", "retrieval.png"):
        assert imread(tmp_path / "new" / picture).std() > 0


def test_show_prints_no_control_code_or_line_from_a_file(tmp_path):
    replace(random_pattern(), info={"a\x1b[2J": "b\nkeep 1\x07\u202e\ud800"}).save(tmp_path / "p")
    assert r"a\x1b[2J     b keep 1\x07\u202e\ud800" in run("show", tmp_path / "p").split("\n")


def test_show_replaces_only_its_own_pictures(tmp_path):
    random_pattern().save(tmp_path / "p")
    for _ in range(2):
        run("show", tmp_path / "p", "--pictures", tmp_path)
    retention_figure(random_pattern(), "mine", 100).savefig(tmp_path / "pattern.png")
    with pytest.raises(ValueError, match="not a flexdkv picture"):
        run("show", tmp_path / "p", "--pictures", tmp_path)


def test_show_gives_the_table_of_a_learned_pattern():
    assert "0.20 46 48% (38% to 58%)" in " ".join(run("show", "SmolLM2-135M-Instruct").split())


def test_the_map_has_a_row_per_head_and_the_nearest_token_first():
    pattern = replace(random_pattern(), sink=0)
    drawn = retention_figure(pattern, "tiny", 100).axes[0].images[0].get_array()
    assert (drawn == pattern.token_mask(100).flatten(0, 1).flip(-1).numpy()).all()
