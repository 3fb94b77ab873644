"""Finds a model in Hugging Face's cache with no network, and records there what that takes.

Other programs fill the same cache, each with only the files that it needs. In a repository's folder:

    snapshots/COMMIT/FILE    a file that was fetched
    refs/REVISION            the commit that a branch or a tag last named; `hf cache prune` deletes the others
    .no_exist/COMMIT/FILE    says that the commit has no such file
"""

import logging
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, try_to_load_from_cache

from octavo.model.errors import ModelError
from octavo.model.formats.adapters import peft
from octavo.model.formats.huggingface.config import read_config
from octavo.model.formats.huggingface.sentence_transformers import TRANSFORMER_SETTINGS
from octavo.model.hub.contents import INDEX, OPTIONAL, WEIGHTS, Located, gather
from octavo.model.hub.names import MAIN, HubName

log = logging.getLogger("octavo")

_MODULES = "modules.json"
_GENERATION = "generation_config.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json"
_COMMIT = re.compile("[0-9a-f]{5,40}")
_PULL = "`octavo pull` fetches it"


def cached(name: HubName) -> Located:
    """Finds the model at its revision, or raises the cause for which that snapshot does not serve."""
    named = refs(name.repository)
    failures = []
    for snapshot in _candidates(name):
        try:
            located = _locate(name, snapshot)
        except ModelError as error:
            failures.append(error)
            continue
        if name.revision in named and named[name.revision] != snapshot.name:
            note = f"The cache lacks this model at {name.revision}, so this is commit {snapshot.name[:8]}."
            return replace(located, notes=(*located.notes, note))
        return located
    if failures:
        raise failures[0]
    if others := sorted(named.keys() - {name.revision}):
        cause = f"the cache has {', '.join(others)} but not {name.revision}; give --revision, or {_PULL}"
    elif name.revision != MAIN:
        cause = f"{name.revision} is not in the cache; {_PULL}"
    else:
        cause = f"no such file or folder, and not in the cache; {_PULL}, or says why it cannot"
    raise ModelError(name.text, f"missing: {cause}")


def folder_of(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE).resolve() / "--".join(["models", *repository.split("/")])


def snapshots(repository: str) -> list[Path]:
    """Lists a repository's snapshots, the latest written first."""
    folders = (folder for folder in folder_of(repository).glob("snapshots/*") if folder.is_dir())
    return sorted(folders, key=lambda folder: -folder.stat().st_mtime)


def files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def refs(repository: str) -> dict[str, str]:
    """Maps each cached revision to its commit."""
    folder = folder_of(repository) / "refs"
    commits = {}
    for revision in files_in(folder):
        with suppress(OSError, UnicodeError):  # another program's temporary file, or the Finder's
            commits[revision] = (folder / revision).read_text().strip()
    return commits


def commit_of(name: HubName) -> str | None:
    """Resolves the revision as far as the cache can. A commit may be abbreviated."""
    if commit := refs(name.repository).get(name.revision):
        return commit
    matches = [each.name for each in snapshots(name.repository) if each.name.startswith(name.revision)]
    return matches[0] if len(matches) == 1 and _COMMIT.fullmatch(name.revision) else None


def record_ref(repository: str, revision: str, commit: str) -> None:
    """Points a revision at a commit. One that is itself a commit gets a ref too, to outlast a prune.

    The library writes a ref only for what the hub names at that moment. After a long download, that may be a
    commit of which the cache has nothing.
    """
    ref = folder_of(repository) / "refs" / revision
    ref.parent.mkdir(parents=True, exist_ok=True)
    # Not under refs/, where a scan would take it for a ref.
    unfinished = folder_of(repository) / f".ref-{secrets.token_hex(4)}"
    try:
        unfinished.write_text(commit)
        unfinished.replace(ref)
    finally:
        unfinished.unlink(missing_ok=True)


def record_absent(repository: str, commit: str, files: Collection[str]) -> None:
    """Marks the files that a commit lacks, so that offline they are not taken for ones yet to be fetched."""
    folder = folder_of(repository)
    # Other programs trust these marks, so a listing that may be partial makes none.
    if "config.json" not in files or not (folder / "snapshots" / commit).exists():
        return
    with suppress(OSError):  # a read-only cache
        for file in {WEIGHTS, INDEX, _MODULES, _GENERATION, _TOKENIZER_SETTINGS}.difference(files):
            marker = folder / ".no_exist" / commit / file
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def _candidates(name: HubName) -> list[Path]:
    """Lists the snapshots that may serve a name, the best first."""
    everything = snapshots(name.repository)
    commit = commit_of(name)
    exact = [snapshot for snapshot in everything if snapshot.name == commit]
    if name.revision != MAIN:
        return exact
    # A snapshot that no ref names was main once: Octavo 0.1 wrote no refs, and another program moves main
    # when it fetches a single file.
    named = set(refs(name.repository).values())
    return exact + [snapshot for snapshot in everything if snapshot.name not in named]


def _locate(name: HubName, snapshot: Path) -> Located:
    """Finds the model in one snapshot, or raises what that snapshot lacks."""
    files = files_in(snapshot)
    is_absent = partial(_is_marked_absent, name.repository, snapshot.name)

    def need(file: str) -> Path:
        if file in files:
            return snapshot / file
        if file == WEIGHTS and is_absent(WEIGHTS) and is_absent(INDEX):
            cause = "unsupported: the repository has no safetensors, and Octavo reads no pickled weights"
            raise ModelError(name.text, cause)
        raise ModelError(name.text, f"missing: {file} is not in the cache; {_PULL}")

    located = gather(name, files, need)
    if not located.path.is_dir():
        return located
    try:
        listed = {file.path for file in get_cached_repo_tree(name.repository, revision=snapshot.name)}
    except errors.CachedRepoTreeNotFoundError:  # only a program that fetches whole snapshots leaves a listing
        return replace(located, notes=() if peft.is_adapter(snapshot) else _check_unlisted(name, snapshot))
    # Octavo 0.1 did not fetch these two, and what it downloaded must still open.
    for file in sorted(filter(OPTIONAL.fullmatch, listed - {"chat_template.json", TRANSFORMER_SETTINGS})):
        need(file)
    return located


def _check_unlisted(name: HubName, snapshot: Path) -> tuple[str, ...]:
    """Refuses, warns or returns a note, where the cache cannot tell whether a file that matters exists."""
    head = next(iter(read_config(snapshot).items("architectures", str, [])), "")  # a class of transformers
    generates = head.endswith(("ForCausalLM", "LMHeadModel", "Generation"))
    only_embeds = not generates and not head.endswith("Classification")
    relevant = [_MODULES, _TOKENIZER_SETTINGS, _GENERATION] if generates else [_MODULES, _TOKENIZER_SETTINGS]
    unknown = [
        file
        for file in relevant
        if try_to_load_from_cache(name.repository, file, revision=snapshot.name) is None
    ]
    # Octavo 0.1 fetched each of these that exists, and left neither a ref nor a mark.
    may_be_ours = (
        snapshot.name not in refs(name.repository).values()
        and not (folder_of(name.repository) / ".no_exist" / snapshot.name).exists()
    )
    if only_embeds and _MODULES in unknown:
        cause = f"{_MODULES}, which says how to pool embeddings, is not in the cache; {_PULL}"
        # sentence-transformers saves a model with no head. One with a head seldom has the file.
        if head.endswith("Model") and not may_be_ours:
            raise ModelError(name.text, f"missing: {cause}")
        log.warning("%s: %s, if the model has one", name.repository, cause)
        unknown.remove(_MODULES)
    if may_be_ours or not unknown:
        return ()
    return (f"The cache cannot tell whether the model has {' or '.join(unknown)}. `octavo pull` checks.",)


def _is_marked_absent(repository: str, commit: str, file: str) -> bool:
    found = try_to_load_from_cache(repository, file, revision=commit)
    return found is not None and not isinstance(found, str)
