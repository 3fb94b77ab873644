"""Removes a model from Hugging Face's cache, and nothing that anything else there still refers to.

A snapshot's file is a link to a blob of its repository. That blob may in turn be a link into a store that all
repositories share. The library's own strategies delete from the store, under its locks.
"""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedRepoInfo, CachedRevisionInfo, DeleteCacheStrategy, HFCacheInfo, constants

from octavo.model.errors import ModelError
from octavo.model.formats.gguf import choice as gguf_choice
from octavo.model.hub.cache import commit_of
from octavo.model.hub.inventory import damaged, folder_size, named_files, scan
from octavo.model.hub.names import MAIN, HubName


@dataclass(frozen=True)
class Removal:
    strategy: DeleteCacheStrategy

    @property
    def bytes(self) -> int:
        """Gives the room that the removal frees."""
        return self.strategy.expected_freed_size

    def carry_out(self) -> None:
        """Deletes the files, and raises OSError if any stays."""
        strategy = self.strategy
        blobs = strategy.blobs.union(*(folder.glob("blobs/*") for folder in strategy.repos))
        # The store knows only of the links that the library made, and not of those in a copied folder.
        shared = _shared_with_others(blobs)
        for link in shared:
            link.unlink()
        replace(strategy, blobs=strategy.blobs - shared).execute()
        # The library only logs a refusal.
        for folder in strategy.repos | strategy.snapshots:
            if folder.exists():
                shutil.rmtree(folder)
        for file in strategy.refs | strategy.blobs:
            file.unlink(missing_ok=True)


def plan_removal(name: HubName) -> Removal:
    """Plans to remove a repository or, with a tag, one GGUF. A revision other than main narrows either."""
    if name.text.endswith(":"):  # as from a script's unset variable, which must not cost the whole repository
        raise ModelError(name.text, "missing: a type or a file after the colon")
    cache = scan()
    for repository in cache.repos:
        if (repository.repo_type, repository.repo_id) == ("model", name.repository):
            return Removal(_strategy(name, cache, repository))
    folder = damaged(cache).get(name.repository)
    if folder is None:
        raise ModelError(name.text, "missing: not in Hugging Face's cache; `octavo list` shows what is")
    if name.tag or name.revision != MAIN:
        raise ModelError(name.text, f"damaged in the cache; `octavo rm {name.repository}` removes all of it")
    nothing = cache.delete_revisions()
    return Removal(replace(nothing, repos=frozenset([folder]), expected_freed_size=folder_size(folder)))


def _strategy(name: HubName, cache: HFCacheInfo, repository: CachedRepoInfo) -> DeleteCacheStrategy:
    revisions = repository.revisions if name.revision == MAIN else frozenset([_revision(name, repository)])
    if name.tag:
        files = named_files(replace(repository, revisions=revisions))
        names = set(files.values())
        parts = _with_unshared_mmproj(gguf_choice.choose(name.text, name.tag, names), names)
        chosen = {file for file in files if files[file] in parts}
        is_downloading = any(repository.repo_path.glob("blobs/*.incomplete"))
        if is_downloading or chosen != named_files(repository).keys():
            return cache.delete_files(*chosen)
    # A copy of a repository has the same commits, and must not go with it.
    alone = replace(cache, repos=frozenset([repository]))
    strategy = alone.delete_revisions(*(revision.commit_hash for revision in revisions))
    return strategy if revisions else replace(strategy, repos=frozenset([repository.repo_path]))


def _with_unshared_mmproj(parts: list[str], files: set[str]) -> list[str]:
    """Adds a GGUF's vision tower to its parts, unless another model there uses it too."""
    tower = gguf_choice.mmproj_for(parts[0], files)
    others = (model for model in gguf_choice.models(files) if model not in parts)
    if tower is None or any(gguf_choice.mmproj_for(model, files) == tower for model in others):
        return parts
    return [*parts, tower]


def _revision(name: HubName, repository: CachedRepoInfo) -> CachedRevisionInfo:
    commit = commit_of(name)
    for revision in repository.revisions:
        if revision.commit_hash == commit:
            if others := sorted(revision.refs - {name.revision}):
                cause = f"is also {', '.join(others)} in the cache; leave out the revision to remove them all"
                raise ModelError(name.text, cause)
            return revision
    raise ModelError(name.text, f"missing: {name.revision} is not in Hugging Face's cache")


def _shared_with_others(blobs: frozenset[Path]) -> set[Path]:
    """Finds the blobs that link to a file in the shared store which some other blob still needs."""
    links = {path for path in Path(constants.HF_HUB_CACHE).resolve().glob("*/blobs/*") if path.is_symlink()}
    kept = {link.resolve() for link in links - blobs}
    return {link for link in links & blobs if link.resolve() in kept}
