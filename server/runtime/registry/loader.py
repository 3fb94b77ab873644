"""Sizes and starts a server's models, within one budget of memory and on one pool of threads."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from octavo.model.backends import SharedThreads
from octavo.model.loader import Model, start_threads
from octavo.server.errors import SettingsError
from octavo.server.runtime import machine
from octavo.server.runtime.registry.served import ServedModel
from octavo.server.runtime.registry.specs import common_settings, fitted_settings
from octavo.server.runtime.sizing import resident_weight_bytes
from octavo.server.runtime.startup import (
    WORKING_BYTES,
    EngineConfig,
    Runtime,
    free_memory,
    read_model,
    size_runtime,
)
from octavo.server.settings import EngineSettings, RegistrySettings

# A model whose share of the memory holds fewer tokens than this takes more, and others make room for it.
_USEFUL_CONTEXT = 2048


class ModelLoader:
    """Does the slow, blocking part of loading, for one thread at a time.

    A model's size never depends on which others are loaded just then. So it has the same context, and gives
    the same answers, each time that it comes back.
    """

    def __init__(
        self,
        settings: RegistrySettings,
        defaults: EngineSettings,
        *,
        has_several: bool,
        is_offline: bool = False,
    ) -> None:
        self.common = common_settings(defaults)
        self._has_several = has_several
        self._is_offline = is_offline
        self._cap = settings.max_memory_mb * 10**6 if settings.max_memory_mb else math.inf
        self._free = 0
        self._threads: SharedThreads | None = None
        self._thread_count = defaults.threads or machine.usable_cores()

    @property
    def budget(self) -> int:
        """The bytes for the weights and caches of all the loaded models."""
        return int(min(self._cap, self._free))

    def fit_together(self, sizes: Sequence[int]) -> bool:
        """Says whether models of these sizes may be loaded at once. Each also has a tokenizer and buffers."""
        return sum(sizes) <= min(self._cap, self._free - WORKING_BYTES * (len(sizes) - 1))

    def prepare_listed(self, listed: Sequence[tuple[ServedModel, Model]]) -> list[EngineConfig]:
        """Fixes the budget, and sizes the models that the server starts with so that all fit, if they can."""
        self._free = free_memory()
        weights = [resident_weight_bytes(model.plan, each.spec.settings.backend) for each, model in listed]
        spare = int(min(self._cap, self._free - WORKING_BYTES * (len(listed) - 1))) - sum(weights)
        if len(listed) > 1 and spare > 0:
            for (served, _), own in zip(listed, weights, strict=True):
                # Caches take at most half of what their model is offered beyond its weights.
                served.memory_share = own + 2 * spare // len(listed)
        return [self._size(served, model, downloads=True) for served, model in listed]

    def prepare(self, served: ServedModel) -> EngineConfig:
        """Reads and sizes a model for a request, which must never start a download."""
        model = read_model(served.spec.source, served.spec.settings, downloads=False)
        return self._size(served, model, downloads=False)

    def start(self, config: EngineConfig, *, progress: bool = False) -> Runtime:
        beside = None
        if self._has_several and config.settings.backend == "cpu":
            beside = self._threads = self._threads or start_threads(self._thread_count)
        runtime = config.start(progress=progress, beside=beside)
        runtime.engine.scheduler.budget.is_offline = self._is_offline
        return runtime

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
            self._threads = None

    def _size(self, served: ServedModel, model: Model, *, downloads: bool) -> EngineConfig:
        """Tries its share beside the listed models, then one that leaves room for others, and then it all."""
        settings = served.spec.settings
        if not self._has_several:
            return size_runtime(model, settings, self.budget, downloads=downloads)
        settings = replace(fitted_settings(model, settings, self.common), threads=self._thread_count)
        weights = resident_weight_bytes(model.plan, settings.backend)
        useful = min(_USEFUL_CONTEXT, settings.max_model_len or model.plan.context_length)
        for share in filter(None, (served.memory_share, (weights + self.budget) // 2)):
            with suppress(SettingsError):  # if more memory does not mend it, the last try raises it
                config = size_runtime(model, settings, min(share, self.budget), downloads=downloads)
                if config.capacity.context >= useful and config.model.vision is model.vision:
                    return config
        try:
            return size_runtime(model, settings, self.budget, downloads=downloads)
        except SettingsError as error:
            raise SettingsError(error.fault, f"{error.given} (for {served.name!r})".lstrip()) from None
