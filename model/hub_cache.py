"""What Hugging Face's cache holds, whichever program put it there, and how to remove it."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from huggingface_hub import CachedRepoInfo, HFCacheInfo, constants, scan_cache_dir

from octavo.model import hub
from octavo.model.architectures import family
from octavo.model.errors import ModelError
from octavo.model.formats import gguf_file
from octavo.model.formats.huggingface_config import read_config


@dataclass(frozen=True)
class Entry:
    name: str  # as commands take it
    bytes: int
    modified: float
    kind: str  # "safetensors", "gguf", or "other" for what is incomplete or of a kind that Octavo cannot run


@dataclass(frozen=True)
class Removal:
    bytes: int
    carry_out: Callable[[], None]


def entries() -> list[Entry]:
    """One for each GGUF, and one for the rest of a repository."""
    cache = _scan()
    found = [
        Entry(name, _size(folder), folder.stat().st_mtime, _kind(name))
        for name, folder in _damaged(cache).items()
    ]
    for repository in cache.repos:
        if repository.repo_type != "model":
            continue
        name, rest = repository.repo_id, repository.size_on_disk
        files = set(_files(repository).values())
        for file in sorted(f for f in files if f.endswith(".gguf") and gguf_file.is_first_part(f)):
            with suppress(ModelError):
                size = sum(blob.stat().st_size for blob in set(_gguf(repository, file).values()))
                found.append(Entry(f"{name}:{file}", size, repository.last_modified, "gguf"))
                rest -= size
        if rest > 0 or not files:
            found.append(Entry(name, rest, repository.last_modified, _kind(name)))
    return sorted(found, key=lambda entry: entry.name.lower().partition(":"))


def removal(name: str) -> Removal:
    """Of a whole repository or, with `:TYPE` or `:FILE`, of one GGUF."""
    (wanted, colon, tag), cache = name.partition(":"), _scan()
    if colon and not tag:  # as from a script's unset variable, which must not cost the whole repository
        raise ModelError(name, "missing: a type or a file after the colon")
    for repository in cache.repos:
        if (repository.repo_type, repository.repo_id) != ("model", wanted):
            continue
        if not tag:
            # A copy of a repository has the same revisions, and must not go with it.
            revisions = (revision.commit_hash for revision in repository.revisions)
            strategy = replace(cache, repos=frozenset([repository])).delete_revisions(*revisions)
            whole = replace(strategy, repos=frozenset([repository.repo_path]))  # even with no revision
            return Removal(repository.size_on_disk, partial(_remove, repository.repo_path, whole.execute))
        links = _gguf(repository, tag)
        everything = (file for each in cache.repos for revision in each.revisions for file in revision.files)
        blobs = set(links.values()) - {file.blob_path for file in everything if file.file_path not in links}
        return Removal(sum(blob.stat().st_size for blob in blobs), partial(_unlink, {*links, *blobs}))
    if folder := _damaged(cache).get(name):
        return Removal(_size(folder), partial(shutil.rmtree, folder))
    raise ModelError(name, "missing: not in Hugging Face's cache; `octavo list` shows what is")


def _scan() -> HFCacheInfo:
    try:
        Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except OSError as error:
        raise ModelError(constants.HF_HUB_CACHE, f"cannot be read: {error}") from None


def _damaged(cache: HFCacheInfo) -> dict[str, Path]:
    """The models that the scan passes over, as it does for one broken link. They still take up the disk."""
    sound = {repository.repo_path.name for repository in cache.repos}
    return {
        folder.name.removeprefix("models--").replace("--", "/"): folder
        for folder in Path(constants.HF_HUB_CACHE).glob("models--*")
        if folder.is_dir() and folder.name not in sound
    }


def _size(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())


def _files(repository: CachedRepoInfo) -> dict[Path, str]:
    """Each file of each revision, and its name in the repository."""
    return {
        file.file_path: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repository.revisions
        for file in revision.files
    }


def _gguf(repository: CachedRepoInfo, tag: str) -> dict[Path, Path]:
    """The files of one model, in every revision, and the blob that each links to."""
    files = _files(repository)
    parts = hub.gguf_parts(repository.repo_id, tag, set(files.values()))
    return {path: path.resolve() for path, name in files.items() if name in parts}


def _kind(name: str) -> str:
    with suppress(ModelError):
        if (path := hub.cached(name)) is not None and path.is_dir():
            family(read_config(path))
            return "safetensors"
    return "other"


def _remove(folder: Path, attempt: Callable[[], None]) -> None:
    attempt()
    if folder.exists():  # the hub's library only logs a refusal
        shutil.rmtree(folder)


def _unlink(paths: set[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
