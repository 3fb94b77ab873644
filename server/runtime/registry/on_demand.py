"""Keeps the records of the models that the catalog has found, and reads each to learn what it can do."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from octavo.server.runtime.registry.catalog import Catalog, Found
from octavo.server.runtime.registry.heap import trim_heap
from octavo.server.runtime.registry.served import Description, ServedModel, Task, describe_unsized
from octavo.server.runtime.startup import read_model
from octavo.server.settings import EngineSettings, ModelSpec, RegistrySettings

log = logging.getLogger("octavo")

# Reading a model's vocabulary can take a second or two, and front ends give up on a slow list of models.
_PATIENCE_SECONDS = 3
_POLL_SECONDS = 0.02


class OnDemandModels:
    """The models that a request may name beyond the listed ones. Use it on the event loop."""

    def __init__(
        self, settings: RegistrySettings, defaults: EngineSettings, listed: Sequence[ServedModel]
    ) -> None:
        self._catalog = Catalog(settings)
        self.has_hub_cache = settings.on_demand
        self.places = [*settings.models_dir, *(["the Hugging Face cache"] if settings.on_demand else [])]
        self._defaults = defaults
        self._listed = listed
        self._by_name: dict[str, ServedModel] = {}  # a record outlives its files, since it has counters
        self._read_at: dict[
            ServedModel, tuple[Path, int]
        ] = {}  # the path and its time, when it was described
        self._scanning: asyncio.Task[None] | None = None
        # What the latest scan has found, in order: the models that can be run, and those still to be read.
        self._runnable: list[ServedModel] = []
        self._unread: list[ServedModel] = []

    def known(self) -> list[ServedModel]:
        return list(self._by_name.values())

    async def find(self, name: str) -> ServedModel | None:
        """Looks up a request's name. It raises ModelError if the cache has only a part of that model."""
        model = self._by_name.get(name)
        if model is not None and (model.runtime is not None or model.waiters):
            return model
        found = await asyncio.to_thread(self._catalog.find, name)
        return self._record_of(found) if found else None

    async def scan(self) -> list[ServedModel]:
        """Lists the models that are there now. If reading them is slow, the last have no description yet."""
        scanning = self.begin_scan()
        await asyncio.wait([scanning], timeout=_PATIENCE_SECONDS)
        while not (scanning.done() or self._unread):
            await asyncio.wait([scanning], timeout=_POLL_SECONDS)
        found = self._runnable + self._unread
        return found + [each for each in self.known() if each.runtime is not None and each not in found]

    async def scan_for(self, task: Task) -> list[ServedModel]:
        """Lists the models at least as far as the first that can do the task. An earlier scan may serve."""

        def has_suited() -> bool:
            first = next((model for model in self._runnable if task in model.tasks), None)
            return first is not None and (first.runtime is not None or Path(first.spec.source).exists())

        if not has_suited():
            scanning = self.begin_scan()
            while not (scanning.done() or has_suited()):
                await asyncio.wait([scanning], timeout=_POLL_SECONDS)
        return self._runnable

    def begin_scan(self) -> "asyncio.Task[None]":
        if self._scanning is None or self._scanning.done():
            self._scanning = asyncio.create_task(self._scan())
        return self._scanning

    def cancel_scan(self) -> None:
        if self._scanning is not None:
            self._scanning.cancel()
            self._scanning = None

    async def describe(self, model: ServedModel) -> Description:
        """Reads a model, unless that has been done and its files have not changed. It raises if it cannot."""
        stamp = None
        with suppress(OSError):  # reading it will say what is wrong
            stamp = model.location and (model.location, model.location.stat().st_mtime_ns)
        has_changed = self._read_at.get(model, stamp) != stamp and model.runtime is None
        if model.description is None or has_changed:
            description = await asyncio.to_thread(_read_description, model.spec)
            await asyncio.to_thread(trim_heap)  # of its tokenizer
            if model.runtime is None:  # or it has been loaded meanwhile, and has a better one
                model.description = description
        if stamp:
            self._read_at[model] = stamp
        assert model.description is not None
        return model.description

    async def _scan(self) -> None:
        found = map(self._record_of, await asyncio.to_thread(self._catalog.scan))
        self._unread = [model for model in found if model not in self._listed]
        self._runnable = []
        while self._unread:
            model = self._unread[0]
            try:
                await self.describe(model)
            except Exception as error:  # other programs fill the cache too, with models of any kind
                log.debug("%r is not listed: %s", model.name, error)
            else:
                self._runnable.append(model)
            del self._unread[0]

    def _record_of(self, found: Found) -> ServedModel:
        """Returns the one record of a model, so that it is loaded once under all its names."""
        for model in self._listed:
            is_same = model.location == found.path and model.spec.settings == self._defaults
            if is_same or found.name in model.names:
                return model
        spec = ModelSpec(str(found.path), self._defaults)
        model = self._by_name.setdefault(found.name, ServedModel(spec, found.name))
        if model.runtime is None:  # the cache may have a later commit by now
            model.spec = spec
            model.location = found.path
        return model


def _read_description(spec: ModelSpec) -> Description:
    return describe_unsized(read_model(spec.source, spec.settings, downloads=False), spec.settings)
