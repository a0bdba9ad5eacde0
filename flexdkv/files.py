"""Versioned, checksummed safetensors files, written atomically."""

import json
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_writable(path: Path, overwrite: bool) -> None:
    """Refuse an output path before the work that would fill it."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give a file name")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists: pass --overwrite, or choose another name")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def write_tensors(
    path: PathLike,
    kind: str,
    version: int,
    tensors: Mapping[str, torch.Tensor],
    header: Mapping[str, Any],
    *,
    private: bool = False,
) -> None:
    """Save tensors and a JSON header as a `flexdkv.<kind>` file; if `private`, for its owner alone."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(header, sort_keys=True)
    metadata = {
        "format": f"flexdkv.{kind}",
        "version": str(version),
        "header": text,
        "crc32": _checksum(on_host, text),
    }
    with replacing(path) as scratch:
        scratch.touch(0o600 if private else 0o666)
        mode = scratch.stat().st_mode
        save_file(on_host, scratch, metadata)
        scratch.chmod(mode)  # safetensors ignores the umask


def read_tensors(
    path: PathLike, kind: str, newest_version: int
) -> tuple[dict[str, torch.Tensor], dict[str, Any], int]:
    """The tensors, header and version that `write_tensors` wrote; anything else is a ValueError."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"no {kind} file at {path}")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"flexdkv.{kind}":
                raise ValueError(f"{path} is not a flexdkv {kind} file")
            if metadata.get("version") not in map(str, range(1, newest_version + 1)):
                raise ValueError(
                    f"{path} has {kind} format version {metadata.get('version')!r}, and this release reads "
                    f"up to version {newest_version}: upgrade flexdkv"
                )
            # Cloned, because a mapped tensor would change or fault if the file were overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a {kind} file: {error}") from None
    if metadata.get("crc32") != _checksum(tensors, metadata.get("header", "")):
        raise ValueError(f"{path} is damaged: its checksum does not match its contents")
    try:
        header = json.loads(metadata.get("header", ""))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError(f"{path} is damaged: its header is not a JSON object")
    return tensors, header, int(metadata["version"])


def read_text(path: PathLike) -> str:
    """Read a user's UTF-8 text file, refusing an empty one."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes): save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def _checksum(tensors: Mapping[str, torch.Tensor], header: str) -> str:
    crc = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
