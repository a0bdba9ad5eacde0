"""Our own pattern and cache files: old ones open, and damaged ones are refused."""

import json
import os
import signal
import struct
import subprocess
import sys

import pytest
import torch
from fuzzing import count_refusals, own_mutants
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Reference, assert_generates
from safetensors.torch import load_file
from saved_caches import CASES, SAVED, continued, model_for
from tiny import random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import PackedCache, Pattern
from flexdkv.cache.serialize import FORMAT_VERSION
from flexdkv.files import read_tensors, replacing, write_tensors

READERS = {"pattern": Pattern.load, "cache": PackedCache.load}
kinds = pytest.mark.parametrize("kind", READERS)


def saved(kind):
    return SAVED / f"{kind}-v1.safetensors"


def test_version_1_files_open_whole():
    pattern, expected = Pattern.load(saved("pattern")), random_pattern()
    assert torch.equal(pattern.bits, expected.bits)
    assert torch.equal(pattern.scores, expected.scores)
    assert (pattern.block, pattern.sink, pattern.recent, pattern.info) == (8, 4, 16, {"model": "tiny"})
    model, ids = tiny_model(), random_ids(110)
    reference = Reference(model, pattern)
    flexdkv.patch(model, pattern, compile=False)
    assert_generates(model, reference, ids, [(0, 100)], cache=PackedCache.load(saved("cache")))


@kinds
@settings(max_examples=200)
@given(data=st.data())
def test_any_damage_is_refused_or_harmless(kind, tmp_path, data):
    whole = saved(kind).read_bytes()
    header_end = 8 + struct.unpack("<Q", whole[:8])[0]
    place = data.draw(st.integers(0, header_end) | st.integers(0, len(whole) - 1))
    flipped = bytes([whole[place] ^ data.draw(st.integers(1, 255))])
    ending = data.draw(st.sampled_from([b"", flipped + whole[place + 1 :], flipped + whole[place:]]))
    path = tmp_path / "damaged.safetensors"
    path.write_bytes(whole[:place] + ending)
    try:
        READERS[kind](path)
    except ValueError as error:
        assert "damaged.safetensors" in str(error)
    else:  # such as other white space in the header
        tensors, header, _ = read_tensors(path, kind, 1)
        torch.testing.assert_close(tensors, read_tensors(saved(kind), kind, 1)[0], atol=0, rtol=0)
        assert header == read_tensors(saved(kind), kind, 1)[1]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_saved_cache_gives_the_logits_that_it_gave_then(version, case, tmp_path):
    path, model = SAVED / f"cache-v{version}-{case}.safetensors", model_for(case)
    assert read_tensors(path, "cache", FORMAT_VERSION)[2] == version
    PackedCache.load(path).save(tmp_path / "again")
    expected = load_file(SAVED / f"logits-v{version}.safetensors")[case]
    for own in (path, tmp_path / "again"):
        logits = continued(model, PackedCache.load(own))
        # New tokens on a rounding edge may go either way. And `keep` now evicts from short turns too.
        compared = slice(-1 if (case, version) == ("sliding", 1) else None)
        assert (logits - expected)[:, compared].abs().mean() < 3e-4


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("case", ["sliding", "int8", "int4", "residual"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@torch.no_grad()
def test_a_cache_with_any_odd_field_is_refused_or_usable(version, case, tmp_path):
    tensors, header, _ = read_tensors(SAVED / f"cache-v{version}-{case}.safetensors", "cache", version)
    model = model_for(case)

    def use(path):
        assert model(random_ids(3, 3), cache=PackedCache.load(path)).logits.shape == (3, 3, 97)

    assert (
        count_refusals(own_mutants(tmp_path / "odd", "cache", tensors, header, version, (120, 80)), use) > 120
    )


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize(
    ("case", "change"),
    [
        (
            "int8",
            lambda _, header: header.update(layers=[]) or header["origin"]["architecture"].update(windows=[]),
        ),
        ("int8", lambda _, header: header["origin"].update(heads=[0, 10**7])),
        ("int8", lambda tensors, _: tensors.update({"1.constants": tensors["1.constants"][..., :1]})),
        ("int8", lambda tensors, _: tensors["1.constants"].zero_()),
        ("int8", lambda tensors, _: tensors["1.blocks"][:, 0].fill_(0)),
        ("int8", lambda tensors, _: tensors["positions"].sub_(1)),
        ("int4", lambda _, header: header["layers"][1].update(archives=[])),
        ("int4", lambda _, header: header["layers"][1]["archives"][0][0].update(tokens=0)),
        ("residual", lambda _, header: header["layers"][1]["archives"][0][0]["tensors"].pop("low")),
        ("sliding", lambda tensors, _: tensors["1.page1"][0, 0].fill_(torch.nan)),
    ],
)
def test_an_inconsistent_cache_is_refused(case, change, tmp_path):
    tensors, header, _ = read_tensors(SAVED / f"cache-v1-{case}.safetensors", "cache", 1)
    change(tensors, header)
    write_tensors(tmp_path / "odd", "cache", 1, tensors, header)
    with pytest.raises(ValueError, match=r"inconsistent|must list"):
        model_for(case)(random_ids(3, 3), cache=PackedCache.load(tmp_path / "odd"))


@kinds
@pytest.mark.parametrize("claim", ["header", "tensor"])
def test_a_header_that_claims_a_huge_size_is_refused(kind, claim, tmp_path):
    header = json.dumps({"bits": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}).encode()
    path = tmp_path / "huge.safetensors"
    path.write_bytes(struct.pack("<Q", 2**50 if claim == "header" else len(header)) + header)
    with pytest.raises(ValueError, match="damaged"):
        READERS[kind](path)


@kinds
def test_a_newer_version_another_kind_and_a_missing_file_are_named(kind, tmp_path):
    write_tensors(tmp_path / "new.safetensors", kind, 99, {}, {})
    with pytest.raises(ValueError, match="upgrade flexdkv"):
        READERS[kind](tmp_path / "new.safetensors")
    with pytest.raises(ValueError, match=f"not a flexdkv {kind}"):
        READERS[kind](saved("cache" if kind == "pattern" else "pattern"))
    with pytest.raises(FileNotFoundError, match="missing"):
        READERS[kind](tmp_path / "missing.safetensors")


def test_every_version_up_to_the_newest_is_read(tmp_path):
    for version in (1, 2):
        write_tensors(tmp_path / "file", "cache", version, {}, {"a": 1})
        assert read_tensors(tmp_path / "file", "cache", 2) == ({}, {"a": 1}, version)


@kinds
def test_a_full_disk_is_named_and_leaves_the_old_file(kind, tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / "file"
    path.write_bytes(saved(kind).read_bytes()[:-1])  # ours, though cut short
    loaded, limits = READERS[kind](saved(kind)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*file: .*too large"):
            loaded.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {"file": saved(kind).read_bytes()[:-1]}


@kinds
def test_a_save_replaces_only_an_empty_file_or_its_own_kind(kind, tmp_path):
    loaded, path = READERS[kind](saved(kind)), tmp_path / "file"
    for content in (b"notes", saved("cache" if kind == "pattern" else "pattern").read_bytes()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"not a flexdkv {kind}"):
            loaded.save(path)
        assert path.read_bytes() == content
    path.write_bytes(b"")
    for _ in range(2):
        loaded.save(path)
    READERS[kind](path)


def test_a_killed_save_is_cleared_away_and_a_running_one_is_not(tmp_path):
    script = """
import os, signal
from flexdkv.files import replacing
with replacing("file", "pattern"), replacing("other", "pattern"):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 2
    with replacing(tmp_path / "file", "pattern") as running:
        assert len(list(tmp_path.iterdir())) == 2  # this save's folder has taken the killed one's place
        for folder in tmp_path.iterdir():
            os.utime(folder, (0, 0))
        random_pattern().save(tmp_path / "file")
        assert running.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_pattern_follows_the_umask_and_a_cache_is_private(make_pair, device, tmp_path):
    before = os.umask(0o027)
    try:
        random_pattern().save(tmp_path / "pattern")
        flexdkv.prefill(make_pair()[0], random_ids(5, device=device)).save(tmp_path / "cache")
    finally:
        os.umask(before)
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {
        "pattern": 0o640,
        "cache": 0o600,
    }
