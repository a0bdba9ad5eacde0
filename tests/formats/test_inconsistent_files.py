"""Files that are whole but make no sense get a ValueError, quickly and in little memory."""

import json
import zipfile

import pytest
import torch
from fuzzing import count_refusals, mutants, own_mutants
from typer.testing import CliRunner

from flexdkv import Pattern
from flexdkv.architecture import Architecture
from flexdkv.cli import app
from flexdkv.files import read_tensors, write_tensors
from flexdkv.methods.residual import residual_codes
from flexdkv.methods.residual_file import read_codec
from flexdkv.pattern.sources import pattern_for

MODEL = Architecture("llama", 4, 2, 4, (None, 8))
pytestmark = pytest.mark.usefixtures("memory_cap")


def test_a_pattern_is_refused_or_usable(tmp_path):
    row = dict.fromkeys(["keep", "accuracy", "accuracy_low", "accuracy_high", "kl"], 0.5)
    row |= {"correct": 1, "questions": 2, "prose_tokens": 3}
    info = {"model": "tiny", "recipe": "default", "query_heads": 4, "held_out": [row]}
    extras = {"scores": torch.ones(2, 2, 3), "retrieval": torch.ones(2, 4, 3)}
    Pattern(torch.ones(2, 2, 3), **extras, architecture=MODEL, info=info).save(path := tmp_path / "p")

    def use(path):
        pattern = pattern_for(path, MODEL)
        assert pattern.token_mask(2000).shape == (2, 2, 2000)
        assert pattern.retrieval is None or pattern.retrieval.mean(-1).isfinite().all()
        shown = CliRunner().invoke(app, ["show", str(path)], catch_exceptions=False).stdout
        assert "kept MiB" in shown and "\x1b" not in shown

    use(path)
    assert count_refusals(own_mutants(path, "pattern", *read_tensors(path, "pattern", 1)[:2]), use) > 300


@pytest.mark.parametrize("encoder", [{"importance": [16]}, {"gate": [16, 5], "up": [16, 5], "down": [5, 8]}])
def test_a_codec_with_any_odd_field_is_refused_or_usable(tmp_path, encoder):
    shapes = encoder | {"decoder": [8, 16]}
    tensors = {f"{layer}.{name}": torch.ones(shape) for layer in (0, 1) for name, shape in shapes.items()}
    header, path = json.loads(json.dumps({"architecture": MODEL.to_json()})), tmp_path / "codec"

    def use(path):
        weights = read_codec(path, MODEL)
        for layer in (0, 1):
            codes = residual_codes(torch.ones(3, 16), torch.zeros(3, 16), weights[layer])
            rebuilt = codes @ weights[layer]["decoder"]
            assert rebuilt.shape == (3, 16) and rebuilt.isfinite().all()

    write_tensors(path, "codec", 1, tensors, header)
    use(path)
    assert count_refusals(own_mutants(path, "codec", tensors, header), use) > 600


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("moa.json", {"alphas": [[0, 64, 0, 0]] * 2, "betas": [[0.5] * 4] * 2}),
        ("config.json", {"sink_size": 4, "recent_size": 8}),
        ("budget.pt", {"pattern": torch.ones(2, 4, 3)}),
        ("lists.pt", {"pattern": [[[1, 0]] * 4] * 2}),
        ("m-data-0.pt", [torch.ones(2), torch.zeros(2)]),
    ],
)
def test_another_projects_file_is_refused_or_usable(tmp_path, name, content):
    (tmp_path / "heads.tsv").write_text("0.1 0.9\n0.5 0.2")

    def use(content):
        path = tmp_path / name
        torch.save(content, path) if path.suffix == ".pt" else path.write_text(json.dumps(content))
        source = tmp_path / "heads.tsv" if name == "config.json" else path
        assert 0 <= pattern_for(source, MODEL).kept_share(2000) <= 1

    assert count_refusals(mutants(content, 200), use) > 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: torch.ones(1).expand(18000, 18000), "too large"),
        (lambda: {"pattern": torch.ones(1).expand(32, 32, 10**6)}, "too large"),
        (lambda: {"pattern": [[[1] * 1000] * 1000] * 1000}, "too large"),
        (lambda: [torch.ones(1).expand(10**9)] * 2, "too large"),
        (lambda: torch.ones(2, 2).to_sparse(), "dense tensor"),
        (lambda: torch.ones(2, 2, device="meta"), "dense tensor"),
    ],
)
def test_a_small_pickle_of_a_huge_or_hollow_table_is_refused(tmp_path, content, message):
    torch.save(content(), tmp_path / "a.pt")
    with pytest.raises(ValueError, match=message):
        pattern_for(tmp_path / "a.pt", MODEL)


def test_a_compressed_pickle_is_judged_by_its_full_size(tmp_path, monkeypatch):
    monkeypatch.setattr("flexdkv.pattern.tables.MAX_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data/0", bytes(2**21))
    with pytest.raises(ValueError, match="too large"):
        Pattern.load(tmp_path / "a.pt")


@pytest.mark.parametrize(
    "change",
    [
        {"kv_heads": 3},
        {"kv_heads": True},
        {"head_dim": 10**7},
        {"windows": [0]},
        {"model_type": "a\n"},
        {"x": 1},
    ],
)
def test_an_impossible_architecture_is_refused(change):
    with pytest.raises(ValueError, match=r"must|has the fields"):
        Architecture.from_json(MODEL.to_json() | change)
