"""Where patterns are kept: our own file, folders and the Hub. It deals in a pattern's fields."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from flexdkv.architecture import Architecture
from flexdkv.files import PathLike, read_tensors, write_tensors
from flexdkv.pattern.baselines import Fields
from flexdkv.pattern.published import SUFFIXES, reader_for
from flexdkv.pattern.tables import check_size

FORMAT_VERSION = 1
HUB_FILENAME = "pattern.safetensors"

_HEADER = ("block", "sink", "recent", "architecture", "info")
_TENSORS = {
    "bits": [torch.bool],
    "scores": [torch.float32],
    "retrieval": [torch.float64, torch.float32, torch.bfloat16, torch.float16],
}
# What a folder may hold, in the order tried.
_IN_FOLDER = (HUB_FILENAME, "full_attention_heads.tsv", "moa_alpha_beta.json", "*.pt", "patterns/*.pt")


def write_file(path: PathLike, fields: Fields) -> None:
    header = {name: fields[name] for name in _HEADER}
    header["architecture"] = fields["architecture"] and fields["architecture"].to_json()
    tensors = {name: fields[name] for name in _TENSORS if fields[name] is not None}
    write_tensors(path, "pattern", FORMAT_VERSION, tensors, header)


def read_file(path: PathLike) -> Fields:
    tensors, header, _ = read_tensors(path, "pattern", FORMAT_VERSION)
    try:
        if header.keys() != set(_HEADER) or "bits" not in tensors:
            raise ValueError(f"it must hold bits, {', '.join(_HEADER)}")
        for name, tensor in tensors.items():
            if tensor.dtype not in _TENSORS.get(name, ()):
                raise ValueError(f"it has no place for a tensor {name!r:.40} of {tensor.dtype}")
        check_size(tensors["bits"].shape, "bits", most_values=None)
        if header["architecture"] is not None:
            header["architecture"] = Architecture.from_json(header["architecture"])
    except ValueError as error:
        raise ValueError(f"{path} is not a valid pattern: {error}") from None
    return tensors | header


def read_source(source: PathLike, architecture: Architecture | None = None, **options: Any) -> Fields:
    """Read a file, a folder, a glob or a Hub name. `architecture` gives head counts that files lack."""
    if _is_hub_name(source):
        place = {name: options.pop(name) for name in ("filename", "revision") if name in options}
        source = _download(str(source), **place)
    paths = _files_at(Path(source).expanduser())
    reader = reader_for(paths) or (lambda: read_file(paths[0]))
    accepted = list(inspect.signature(reader).parameters)
    if unknown := sorted(options.keys() - set(accepted)):
        raise ValueError(
            f"{source} takes no option {', '.join(unknown)}; its format has {', '.join(accepted) or 'none'}"
        )
    if architecture is not None and "kv_heads" in accepted:
        options.setdefault("kv_heads", architecture.kv_heads)
    return reader(**options)


def push(
    save: Callable[[Path], None], repo_id: str, filename: str = HUB_FILENAME, private: bool | None = None
) -> str:
    """Upload what `save` writes, creating the repository if need be. Returns the commit's address."""
    api = HfApi()
    repo = api.create_repo(repo_id, private=private, exist_ok=True)
    with TemporaryDirectory() as folder:
        path = Path(folder, HUB_FILENAME)
        save(path)
        return api.upload_file(path_or_fileobj=path, path_in_repo=filename, repo_id=repo.repo_id).commit_url


def _download(repo_id: str, filename: str = HUB_FILENAME, revision: str | None = None) -> str:
    try:
        return hf_hub_download(repo_id, filename, revision=revision)
    except (EntryNotFoundError, HfHubHTTPError) as error:
        raise FileNotFoundError(
            f"{repo_id} is not a local file, and the Hub gave no {filename} for that name: {error}"
        ) from error


def _is_hub_name(source: PathLike) -> bool:
    """`owner/name`, unless it looks like a path: a mistyped one should not reach for the network."""
    return (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) is not None
        and not source.lower().endswith((".safetensors", *SUFFIXES))
        and not Path(source).exists()
    )


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        for name in (*_IN_FOLDER, "*.safetensors"):
            if found := sorted(path.glob(name)):
                return found
        raise ValueError(f"the folder {path} holds no pattern: looked for {', '.join(_IN_FOLDER)}")
    if "*" in path.name and (found := sorted(path.parent.glob(path.name))):
        return found
    raise FileNotFoundError(f"no pattern file at {path}")
