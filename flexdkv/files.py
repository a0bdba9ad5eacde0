"""Our files: written atomically, never over a file of another kind, and checked when they are read."""

import json
import os
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

# How each kind of file begins. A kind that is not listed is a safetensors file that names it in its header.
_OPENINGS = {
    "picture": rb"\x89PNG.{0,100}tEXtSoftware\0flexdkv",
    "report": rb'Pruned (before|after) the question.{0,50} Scores are in percent|\{"model": .*"versions": \{"flexdkv"',
    "journal": rb'\r?\n\["[0-9a-f]*("|$)',
}
_LONGEST_OPENING = 2**24
_SCRATCH = ".flexdkv-saving-"
_ABANDONED_SECONDS = 3600


@contextmanager
def replacing(path: PathLike, kind: str) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    check_ours(path, kind)
    prefix = f"{_SCRATCH}{zlib.crc32(os.fsencode(path.name)):08x}-"
    _remove_abandoned(path.parent, prefix)
    try:
        # A folder, because safetensors puts a temporary file of its own beside the one that it is given.
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder, locked(folder):
            scratch = Path(folder, path.name)
            scratch.touch()
            yield scratch
            with scratch.open("r+b") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def check_ours(path: Path, kind: str) -> None:
    """Refuse a path that holds anything but an empty file, or a file of this kind that flexdkv wrote."""
    if not path.exists():
        return
    if not path.is_file():
        raise ValueError(f"{path} is a {'folder' if path.is_dir() else 'special file'}: give a file name")
    with path.open("rb") as file:
        if kind in _OPENINGS:
            ours = re.match(_OPENINGS[kind], file.read(_LONGEST_OPENING), re.DOTALL) is not None
        else:  # by its text, so that a file of ours that was cut short can be replaced
            size = int.from_bytes(file.read(8), "little")
            header = file.read(size) if size <= _LONGEST_OPENING else b""
            ours = f'"format":"flexdkv.{kind}"'.encode() in header
    if not ours and path.stat().st_size:
        raise ValueError(f"{path} exists and is not a flexdkv {kind} file: move it, or write elsewhere")


def check_writable(path: Path, kind: str, overwrite: bool) -> None:
    """Refuse an output path before the work that would fill it."""
    check_ours(path, kind)
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists: pass --overwrite, or choose another name")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def write_picture(path: Path, figure: Any) -> None:
    with replacing(path, "picture") as scratch:
        figure.savefig(scratch, format="png", dpi=120, metadata={"Software": "flexdkv"})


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
    with replacing(path, kind) as scratch:
        mode = scratch.stat().st_mode & (0o600 if private else 0o666)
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
            if metadata.get("version") not in [str(n + 1) for n in range(newest_version)]:
                raise ValueError(
                    f"{path} has {kind} format version {metadata.get('version')!r:.20}, and this release reads "
                    f"up to version {newest_version}: upgrade flexdkv"
                )
            # Cloned, because a mapped tensor would change or fault if the file were overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError, TypeError) as error:  # torch refuses some shapes and dtypes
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


@contextmanager
def locked(folder: PathLike, *, wait: bool = False) -> Iterator[bool]:
    """Try for a lock that ends with this process, however it dies. Yields False if another holds it."""
    with ExitStack() as held:
        free = True
        try:
            if sys.platform != "win32":  # where a file that is being written cannot be removed anyway
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:  # some file systems have no locks
            free = not isinstance(error, BlockingIOError)
        yield free


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove what killed saves left. Locks may not reach other hosts, so other files' scratch must be old."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        with suppress(OSError):
            old = time.time() - scratch.stat().st_mtime > _ABANDONED_SECONDS
            # A save locks its folder before it puts a file there.
            if old or (scratch.name.startswith(prefix) and any(scratch.iterdir())):
                with locked(scratch) as free:
                    if free:
                        shutil.rmtree(scratch)


def _checksum(tensors: Mapping[str, torch.Tensor], header: str) -> str:
    crc = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
