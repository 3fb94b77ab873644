"""Finds the models that may be loaded on demand: in the folders of --models-dir, and in the hub's cache.

A request's name is only ever looked up among what is found here. It is never opened as a path, and never
sent to the hub.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from octavo.model.errors import ModelError
from octavo.model.formats.gguf import choice as gguf_choice
from octavo.model.loader import expand_user
from octavo.server.errors import SettingsError
from octavo.server.settings import RegistrySettings

_DEPTH = 3  # as in PUBLISHER/MODEL/FILE.gguf, which is how LM Studio keeps them
_FOLDER_MARKS = ("config.json", "adapter_config.json")


class Found(NamedTuple):
    name: str  # the same, however a request spelt it
    path: Path


class Catalog:
    """Reads the disk at each call, so it sees a model that was just pulled. Keep it off the event loop."""

    def __init__(self, settings: RegistrySettings) -> None:
        self._has_hub_cache = settings.on_demand
        self._folders = [expand_user(folder).absolute() for folder in settings.models_dir]
        for given, folder in zip(settings.models_dir, self._folders, strict=True):
            if not (given and folder.is_dir()):
                raise SettingsError("--models-dir must be a folder, not", repr(given))

    def scan(self) -> list[Found]:
        """Lists the models. Of several with one name, the first hides the others."""
        by_name: dict[str, Found] = {}
        for found in (*self._in_folders(), *(_scan_hub_cache() if self._has_hub_cache else ())):
            by_name.setdefault(found.name, found)
        return list(by_name.values())

    def find(self, name: str) -> Found | None:
        """Looks up a request's name. It raises ModelError if the cache has only a part of that model."""
        in_folders = list(self._in_folders())
        for spelling in (name, f"{name}.gguf"):
            if found := next((each for each in in_folders if each.name == spelling), None):
                return found
        return _find_in_hub_cache(name) if self._has_hub_cache else None

    def _in_folders(self) -> Iterator[Found]:
        for folder in self._folders:
            yield from (Found(path.relative_to(folder).as_posix(), path) for path in _walk(folder, _DEPTH))


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    """Yields the GGUF models and the Hugging Face folders in a folder, and in those below it."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        # A name that is not valid text could not be put in a reply.
        names = [path.name for path in paths if path.name.isprintable()]
    except OSError:
        return
    ggufs = gguf_choice.models(names)
    for path in (folder / name for name in names):
        with suppress(OSError):  # a folder that this user may not enter
            if not path.is_dir():
                yield from [path] if path.name in ggufs else []
            elif any((path / mark).exists() for mark in _FOLDER_MARKS) and any(path.glob("*.safetensors")):
                yield path
            elif depth > 1:
                yield from _walk(path, depth - 1)


def _scan_hub_cache() -> Iterator[Found]:
    from octavo.model.hub import inventory  # slow to import, and a folder of models has no need of it

    with suppress(ModelError):  # the cache cannot be read
        for entry in inventory.entries():
            with suppress(ModelError):
                if found := _find_in_hub_cache(entry.name):
                    yield found


def _find_in_hub_cache(name: str) -> Found | None:
    from octavo.model.hub import cache, names

    try:
        hub_name = names.parse_name(name)
    except ModelError:
        return None
    if hub_name.revision != names.MAIN or not cache.snapshots(hub_name.repository):
        return None
    path = cache.cached(hub_name).path
    _commit, *file = path.relative_to(cache.folder_of(hub_name.repository) / "snapshots").parts
    return Found(f"{hub_name.repository}:{'/'.join(file)}" if file else hub_name.repository, path)
