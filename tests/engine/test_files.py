"""Our own pattern and cache files: old ones open, and damaged ones are refused."""

import json
import os
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Reference, assert_generates
from tiny import random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import PackedCache, Pattern
from flexdkv.files import read_tensors, write_tensors

SAVED = Path(__file__).parent / "saved"  # written by the release that introduced each version; never rewrite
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


@kinds
@settings(max_examples=150)
@given(data=st.data())
def test_nonsense_under_a_good_checksum_is_refused_or_safe_to_use(kind, tmp_path, data):
    tensors, header, _ = read_tensors(saved(kind), kind, 1)
    name = data.draw(st.sampled_from([*sorted(tensors), *sorted(header)]))
    if name in header:
        header[name] = data.draw(st.sampled_from([None, -1, 10**18, "x", [], {}, 1.5]))
    else:
        changes = [
            lambda x: x[:1],
            lambda x: x[None],
            lambda x: x.double(),
            lambda x: x.long() + 10**9,
            lambda x: x.long() - 999,
        ]
        tensors[name] = data.draw(st.sampled_from(changes))(tensors[name])
    write_tensors(tmp_path / "odd.safetensors", kind, 1, tensors, header)
    try:
        loaded = READERS[kind](tmp_path / "odd.safetensors")
        model = flexdkv.patch(tiny_model(), loaded if kind == "pattern" else random_pattern(), compile=False)
        logits = model(random_ids(3), cache=loaded if kind == "cache" else None).logits
    except ValueError:
        return
    assert logits.isfinite().all()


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


@kinds
def test_a_failed_save_leaves_the_old_file(kind, tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("disk full")

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr("flexdkv.files.save_file", fail)
    with pytest.raises(OSError, match="disk full"):
        READERS[kind](saved(kind)).save(tmp_path / "file")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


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
