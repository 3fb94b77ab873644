"""Lists what Hugging Face's cache holds, whichever program put it there."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, constants, scan_cache_dir

from octavo.model.errors import ModelError
from octavo.model.formats.gguf import choice as gguf_choice
from octavo.model.hub.cache import cached, snapshots
from octavo.model.hub.names import HubName


@dataclass(frozen=True)
class Entry:
    name: str  # as commands take it
    bytes: int
    modified: float
    kind: str  # "safetensors", "gguf", or "other" for what is incomplete or of a kind that Octavo cannot run


def entries() -> list[Entry]:
    """Makes an entry for each GGUF model, and one for the rest of a repository."""
    cache = scan()
    found = [
        Entry(name, folder_size(folder), folder.stat().st_mtime, _kind(name))
        for name, folder in damaged(cache).items()
    ]
    for repository in cache.repos:
        if repository.repo_type != "model":
            continue
        name = repository.repo_id
        files = named_files(repository)
        rest = set(files)
        for model in gguf_choice.models(set(files.values())):
            parts = [*gguf_choice.parts(model), gguf_choice.mmproj_for(model, set(files.values()))]
            own = {file for file in files if files[file] in parts}
            found.append(Entry(f"{name}:{model}", _size(own), repository.last_modified, "gguf"))
            rest -= own
        if rest or not files:
            found.append(Entry(name, _size(rest), repository.last_modified, _kind(name)))
    return sorted(found, key=lambda entry: entry.name.lower().partition(":"))


def scan() -> HFCacheInfo:
    try:
        Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except OSError as error:
        raise ModelError(constants.HF_HUB_CACHE, f"cannot be read: {error}") from None


def damaged(cache: HFCacheInfo) -> dict[str, Path]:
    """Finds the models that the scan passes over, as it does for one broken link. They still take up room."""
    sound = {repository.repo_path.name for repository in cache.repos}
    return {
        folder.name.removeprefix("models--").replace("--", "/"): folder
        for folder in Path(constants.HF_HUB_CACHE).resolve().glob("models--*")
        if folder.is_dir() and folder.name not in sound
    }


def folder_size(folder: Path) -> int:
    """Adds up a folder's files and what its links lead to, each once."""
    return sum(
        file.stat().st_size for file in {path.resolve() for path in folder.rglob("*") if path.is_file()}
    )


def named_files(repository: CachedRepoInfo) -> dict[CachedFileInfo, str]:
    """Maps each file of each revision to its name in the repository."""
    return {
        file: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repository.revisions
        for file in revision.files
    }


def _size(files: set[CachedFileInfo]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in files}.values())


def _kind(repository: str) -> str:
    for snapshot in snapshots(repository):
        with suppress(ModelError):
            if cached(HubName(repository, repository, revision=snapshot.name)).path.is_dir():
                return "safetensors"
    return "other"
