"""Other projects' files: small ones of our own in their layouts, and the real ones where they are at hand."""

import json
import os
from pathlib import Path

import pytest
import torch

from flexdkv import Pattern
from flexdkv.architecture import Architecture
from flexdkv.pattern.sources import pattern_for

GROUPED = Architecture("llama", 4, 2, 16, (None,))
GATES = [[0.9, -0.1], [0.4, 1.0]]


@pytest.fixture
def budget20(tmp_path):
    rows = torch.tensor([[[1, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]], dtype=torch.uint8)
    torch.save({"pattern": rows, "keep_ratio": 0.2, "source_checkpoint": "step43"}, tmp_path / "budget20.pt")
    return tmp_path / "budget20.pt"


@pytest.fixture
def moa_file(tmp_path):
    rules = {"alphas": [[-1024.0, 1024.0, 0.0, 0.0]], "betas": [[0.125, 0.25, 0.3, 0.0]]}
    (tmp_path / "moa_alpha_beta.json").write_text(json.dumps(rules))
    return tmp_path / "moa_alpha_beta.json"


def test_distance_kv_stores_the_union_of_each_group(budget20):
    pattern = Pattern.load(budget20, kv_heads=2)
    assert pattern.bits.int().tolist() == [[[1, 0, 1], [0, 0, 0]]]
    assert (pattern.block, pattern.sink, pattern.recent) == (128, 128, 1024)
    assert pattern.kept_share(1536) == pytest.approx(5 / 6)


def test_the_model_supplies_head_counts(budget20, moa_file):
    assert pattern_for(budget20, GROUPED).bits.int().tolist() == [[[1, 0, 1], [0, 0, 0]]]
    per_query_head = Pattern.load(moa_file, length=4096)
    assert per_query_head.kept_tokens(4096).tolist() == [[128, 2048, 1280, 128]]
    assert pattern_for(per_query_head, GROUPED).kept_tokens(4096).tolist() == [[2048, 1280]]
    assert pattern_for(moa_file, GROUPED).kept_tokens(8192).tolist() == [[3072, 2496]]
    with pytest.raises(ValueError, match="for 4 query heads"):
        pattern_for(budget20, Architecture("llama", 8, 2, 16, (None,)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "give kv_heads"), ({"kv_heads": 3}, "cannot share 3"), ({"sparsity": 0.5}, "no option sparsity")],
)
def test_distance_kv_options_are_checked(budget20, options, message):
    with pytest.raises(ValueError, match=message):
        Pattern.load(budget20, **options)


def test_a_pickle_never_runs_its_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"pattern": MakesFolder()}, tmp_path / "budget20.pt")
    with pytest.raises(ValueError, match="more than tensors"):
        Pattern.load(tmp_path / "budget20.pt", kv_heads=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "9.0e-01\t-1.0e-01\n4.0e-01\t1.0e+00\n",
        "\ufeff0.9\t-0.1\r\n0.4\t1\r\n\r\n",
        "0,9;-0,1;\n;;\n0,4;1;\n",
        '"0.9","-0.1"\n"0.4","1"',
        "# gates\n0.9  -0.1\n0.4  1\n",
    ],
)
def test_duo_attention_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "full_attention_heads.tsv").write_bytes(text.encode())
    (tmp_path / "config.json").write_text('{"sink_size": 2, "recent_size": 3}')
    pattern = Pattern.load(tmp_path, sparsity=0.5)
    assert torch.equal(pattern.scores[..., 0], torch.tensor(GATES).clamp(0, 1))
    assert pattern.kept_tokens(10).tolist() == [[10, 5], [5, 10]]
    assert Pattern.load(tmp_path, sink=64).sink == 64


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b"0.1\t0.2\n0.3\n", "line 2: 1 scores, but the first layer has 2"),
        ("a.tsv", b"0.1\t0.2\n0.3\tnan\n", "line 2: column 2 holds 'nan'"),
        ("a.tsv", b"0\t1\t2\n0.1\t0.2\t0.3\n", "line 1: column 3 .* no title, header"),
        ("a.tsv", "0.1\t0.2".encode("utf-16"), "not UTF-8"),
        ("a.tsv", b"#N/A\t0.2\n0.3\t0.4\n", "line 1: column 1 holds .#N/A"),
        ("a.tsv", b"", "empty"),
        ("a.json", b'{"alphas": [[1]],\n"betas": [[1],]}', "line 2: not valid JSON"),
        ("a.json", b'{"alphas": [[1, 2], [3]], "betas": [[1]]}', "`alphas` .* must be numbers"),
        ("a.json", b'{"alphas": [[1, 2]], "betas": [[1]]}', r"\[1, 2\] alphas but \[1, 1\] betas"),
        ("a.json", b'{"alphas": [[NaN]], "betas": [[1]]}', "not a finite number"),
        ("a.json", b'{"sink_size": 128}', "not a MoA file"),
        ("a.pt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.pt", b"PK\x03\x04 cut short", "damaged"),
        ("a.safetensors", b"<html>", "damaged"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Pattern.load(tmp_path / name)


def test_kvzip_takes_the_maximum_over_one_models_files(tmp_path):
    torch.save(torch.tensor([[0.9, 0.1], [0.5, 0.2]]).half(), tmp_path / "tiny-1b-prose-0.pt")
    torch.save(torch.tensor([[0.1, 0.1], [0.1, 0.7]]).half(), tmp_path / "tiny-1b-code-0.pt")
    assert Pattern.load(tmp_path, ratio=0.6).bits.flatten().tolist() == [True, False, False, True]
    torch.save(torch.ones(2, 2), tmp_path / "other-3b-code-0.pt")
    with pytest.raises(ValueError, match=r"several models \(other-3b, tiny-1b\)"):
        Pattern.load(tmp_path)
    assert Pattern.load(tmp_path / "tiny-1b-*.pt").bits.flatten().tolist() == [True, False, False, True]


def test_a_mistyped_path_is_not_taken_for_a_hub_name():
    with pytest.raises(FileNotFoundError, match="no pattern file at"):
        Pattern.load("patterns/mistyped.safetensors")


PUBLISHED = Path(os.environ.get("FLEXDKV_PUBLISHED_FILES", Path(__file__).parents[3] / "shared" / "data"))
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the other projects' files are not here")


@needs_published
@pytest.mark.parametrize(
    ("source", "count", "first_layer"),
    [
        ("duo-attention/Meta-Llama-3.1-8B-Instruct", 128, [2, 5]),
        ("duo-attention/Llama-2-7B-32K-Instruct", 512, [3, 7, 11, 12, 13, 15, 19, 21, 24, 25, 27, 29]),
        ("kvzip/llama3.1-8b-scbench_qa_eng-0.pt", 153, [0, 2, 7]),
        ("kvzip/qwen2.5-7b-*.pt", 67, [0, 2]),
    ],
)
def test_real_head_scores(source, count, first_layer):
    full = Pattern.load(PUBLISHED / source).bits[..., 0]
    assert full.sum() == count
    assert full[0].nonzero().flatten().tolist() == first_layer


@needs_published
@pytest.mark.parametrize(
    ("model", "kv_heads", "spans", "mean", "grouped"),
    [
        ("lmsys--vicuna-7b-v1.5-16k", 32, [5120, 5120, 7168, 7168], 0.4922, 0.4922),
        ("gradientai--Llama-3-8B-Instruct-262k", 8, [5120] * 4, 0.4918, 0.6548),
        ("meta-llama--Llama-3.2-1B-Instruct", 8, [4096] * 4, 0.4836, 0.6592),
    ],
)
def test_real_moa_rules(model, kv_heads, spans, mean, grouped):
    folder = PUBLISHED / "moa" / model
    pattern = Pattern.load(folder, length=8192)
    assert pattern.kept_tokens(8192)[0, :4].tolist() == spans
    assert pattern.keep == pytest.approx(mean, abs=1e-4)
    assert Pattern.load(folder, length=8192, kv_heads=kv_heads).keep == pytest.approx(grouped, abs=1e-4)
