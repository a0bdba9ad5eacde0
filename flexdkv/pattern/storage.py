"""Patterns on the Hugging Face Hub: one file in a model repository."""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from flexdkv.pattern.rule import Pattern

FILENAME = "pattern.safetensors"


def download(repo_id: str, filename: str = FILENAME, revision: str | None = None) -> Path:
    try:
        return Path(hf_hub_download(repo_id, filename, revision=revision))
    except (EntryNotFoundError, HfHubHTTPError) as error:
        raise FileNotFoundError(
            f"{repo_id} is not a local file, and the Hub gave no {filename} for that name: {error}"
        ) from error


def push(pattern: Pattern, repo_id: str, filename: str = FILENAME, private: bool | None = None) -> str:
    """Upload the pattern, creating the repository if need be. Returns the commit's address."""
    api = HfApi()
    repo = api.create_repo(repo_id, private=private, exist_ok=True)
    with TemporaryDirectory() as folder:
        path = Path(folder, FILENAME)
        pattern.save(path)
        return api.upload_file(path_or_fileobj=path, path_in_repo=filename, repo_id=repo.repo_id).commit_url
