"""The registry, which owns a server's models, their memory and their threads, and finds a request's model.

`served` is the record of one model, and `specs` gives it its settings. `catalog` and `on_demand` find the
models that were not listed. `loader` sizes and starts a model, and `residency` decides when.
"""

import logging
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager

from octavo.model.errors import ModelError
from octavo.server.errors import RequestError, SettingsError
from octavo.server.runtime.registry.loader import ModelLoader
from octavo.server.runtime.registry.on_demand import OnDemandModels
from octavo.server.runtime.registry.residency import Residency, load_failure, stopped
from octavo.server.runtime.registry.served import Description, Lease, ServedModel, Task, describe
from octavo.server.runtime.startup import Runtime, read_model
from octavo.server.settings import ANY_NAME, EngineSettings, ModelSpec, RegistrySettings

log = logging.getLogger("octavo")

# The kinds of model that suit each task, the best first. Failing those, the first model has its say.
_SUITED: dict[Task, tuple[Task, ...]] = {
    "chat": ("chat", "completion"),
    "completion": ("completion",),
    "embed": ("embed",),
    "rerank": ("rerank", "embed"),
    "classify": ("classify", "rerank"),
}
_POOLING_TASKS = ("embed", "rerank", "classify")
_MOST_NAMES_SHOWN = 10


class Registry:
    """A server's models. Requests `use` them while it is `running`, on one event loop at a time."""

    def __init__(
        self,
        listed: list[ServedModel],
        loader: ModelLoader,
        idle_seconds: int | None = None,
        on_demand: OnDemandModels | None = None,
    ) -> None:
        self.listed = listed  # those that the server was started with
        self.on_demand = on_demand
        self.loader = loader
        self.idle_seconds = idle_seconds
        self.has_several = len(listed) > 1 or on_demand is not None
        self._residency: Residency | None = None
        self._has_warned_of_name = False
        self._by_name: dict[str, ServedModel] = {}
        for model in listed:
            for name in model.names:
                if self._by_name.setdefault(name, model) is not model:
                    raise SettingsError("each model needs a name of its own, but two are called", repr(name))

    @classmethod
    def of(cls, runtime: Runtime, names: Sequence[str] = ()) -> "Registry":
        """Makes a registry of one model that has been started already. It is never unloaded."""
        model = ServedModel(ModelSpec(runtime.model.name, names=tuple(names)), runtime.model.name)
        model.attach(runtime, 0)
        return cls([model], ModelLoader(RegistrySettings(), EngineSettings(threads=1), has_several=False))

    def known(self) -> list[ServedModel]:
        """Lists the listed models, and those that have been found on demand so far."""
        return [*self.listed, *(self.on_demand.known() if self.on_demand else ())]

    def runtimes(self) -> list[Runtime]:
        return [model.runtime for model in self.known() if model.runtime is not None]

    async def available(self) -> list[ServedModel]:
        """Lists the models that a request may name now. Some may not have been described yet."""
        return [*self.listed, *(await self.on_demand.scan() if self.on_demand else ())]

    @asynccontextmanager
    async def running(self, stall_seconds: float = math.inf) -> AsyncIterator[None]:
        """Runs the engines for the block. At its end they stop, and the models stay loaded."""
        residency = self._residency = Residency(self.known, self.loader, self.idle_seconds, stall_seconds)
        if self.on_demand:
            self.on_demand.begin_scan()  # reading every model takes a while, the first time
        try:
            yield
        finally:
            if self.on_demand:
                self.on_demand.cancel_scan()
            await residency.close()

    @asynccontextmanager
    async def use(
        self, name: str | None, task: Task, on_found: Callable[[ServedModel], None] = lambda _: None
    ) -> AsyncIterator[Lease]:
        """Finds a request's model, loads it if need be, and keeps it loaded for the block."""
        residency = self._running()
        model, reply_name = await self.find(name, task)
        on_found(model)
        await residency.acquire(model)
        try:
            assert model.runtime is not None
            assert model.async_engine is not None
            if fault := model.async_engine.fault:
                raise fault
            yield Lease(reply_name, model, model.runtime, model.async_engine)
        finally:
            residency.release(model)

    async def find(self, name: str | None, task: Task) -> tuple[ServedModel, str]:
        """Returns the named model, or else the first that suits the task, and its name for a reply."""
        if not name:
            model = await self._default(task)
            return model, model.name
        try:
            named = self._by_name.get(name) or (self.on_demand and await self.on_demand.find(name))
        except ModelError as error:
            raise _not_found(f"The model {name!r:.200} is not served here: {error.cause:.500}.") from None
        if named:
            return named, name
        if takers := [each for each in self.listed if ANY_NAME in each.spec.names]:
            model = _first_suited(takers, task) or takers[0]
            return model, self._name_of_substitute(model, name, task)
        raise self._not_served(name, task)

    async def describe(self, model: ServedModel) -> Description:
        """Says what a model can do, without loading it. One that was found on demand may have to be read."""
        if model.description is not None:
            return model.description
        assert self.on_demand is not None
        try:
            return await self.on_demand.describe(model)
        except Exception as error:
            raise load_failure(model.name, error) from None

    @property
    def has_stopped(self) -> bool:
        return self._running().has_stopped.is_set()

    @property
    def fault(self) -> RequestError | None:
        """The reason why some model can take no request now, if there is one."""
        faults = (model.async_engine.fault for model in self.known() if model.async_engine is not None)
        return next(filter(None, faults), stopped() if self.has_stopped else None)

    async def ending(self) -> RequestError:
        """Waits until the registry is stopped, and returns the error for the requests that this cuts off."""
        await self._running().has_stopped.wait()
        return stopped()

    def stop(self) -> None:
        """Fails the unfinished requests now, and stops each engine after its current step."""
        self._running().stop()

    def halt(self) -> None:
        """Stops from any other thread, or after the loop's end, and waits until the engines have stopped."""
        if self._residency is not None:
            self._residency.halt()

    def close(self) -> None:
        """Ends every thread and process of every model, for good."""
        self.halt()
        for model in self.known():
            if model.runtime is not None:
                model.detach().close()
        self.loader.close()

    def _running(self) -> Residency:
        assert self._residency is not None, "the registry has not been run"
        return self._residency

    async def _default(self, task: Task) -> ServedModel:
        models = self.listed
        if self.on_demand and not any(task in model.tasks for model in models):
            models = [*models, *await self.on_demand.scan_for(task)]
        if not models:
            raise _not_found("This server has no model yet. Fetch one with `octavo pull`, or add one to it.")
        return _first_suited(models, task) or models[0]

    def _name_of_substitute(self, model: ServedModel, requested: str, task: Task) -> str:
        """Returns the name under which a model answers for one that is not served.

        One model's vectors and scores mean nothing beside another's, so they must not pass for them.
        """
        if task not in _POOLING_TASKS:
            return requested
        if not self._has_warned_of_name:
            self._has_warned_of_name = True
            log.warning(
                "A request asked %r for vectors or scores, and %r answered. The two models' cannot be mixed.",
                requested[:200],
                model.name,
            )
        return model.name

    def _not_served(self, requested: str, task: Task) -> RequestError:
        fault = f"The model {requested!r:.200} is not served here."
        if self.on_demand:
            pull = ", and `octavo pull` fetches others" if self.on_demand.has_hub_cache else ""
            return _not_found(f"{fault} /v1/models lists those that are{pull}. A request downloads nothing.")
        served = " or ".join(map(repr, list(self._by_name)[:_MOST_NAMES_SHOWN]))
        if task in _POOLING_TASKS:
            return _not_found(f"{fault} Use {served}, or leave it out.")
        any_name = "start the server with --served-model-name '*' to accept any name"
        return _not_found(f"{fault} Use {served}, leave it out, or {any_name}.")


def start_registry(
    specs: Sequence[ModelSpec],
    settings: RegistrySettings,
    defaults: EngineSettings,
    *,
    progress: bool = False,
    is_offline: bool = False,
    on_sized: Callable[[], object] = lambda: None,
) -> Registry:
    """Checks the listed models, and loads as many as fit, in order. Raises ModelError or SettingsError.

    `defaults` are the server's own settings, which have its threads and serve for the models that are found
    on demand. `on_sized` is called when only the work on the weights is left, which leaves the GIL free.
    Engines that are offline take long steps, since no stream waits for them.
    """
    has_several = len(specs) > 1 or settings.loads_on_demand
    loader = ModelLoader(settings, defaults, has_several=has_several, is_offline=is_offline)
    listed: list[ServedModel] = []
    on_demand = OnDemandModels(settings, loader.common, listed) if settings.loads_on_demand else None
    models = [read_model(spec.source, spec.settings) for spec in specs]
    for spec, model in zip(specs, models, strict=True):
        # An adapter's checkpoint has its base's source, and must not answer for that base.
        location = (*model.checkpoint.adapters, model.checkpoint.source)[0]
        listed.append(ServedModel(spec, model.name, location=location.absolute()))
    registry = Registry(listed, loader, settings.idle_seconds, on_demand)
    configs = loader.prepare_listed(list(zip(listed, models, strict=True)))
    on_sized()
    with ExitStack() as on_failure:
        on_failure.callback(registry.close)
        for served, config in zip(listed, configs, strict=True):
            served.description = describe(config.model, config.request_builder)
            loaded = [each.memory for each in listed if each.runtime is not None]
            if not loaded or loader.fit_together([*loaded, config.memory]):
                served.attach(loader.start(config, progress=progress), config.memory)
        on_failure.pop_all()
    return registry


def _first_suited(models: Sequence[ServedModel], task: Task) -> ServedModel | None:
    return next((model for kind in _SUITED[task] for model in models if kind in model.tasks), None)


def _not_found(message: str) -> RequestError:
    return RequestError(message, "model", "model_not_found", 404)
