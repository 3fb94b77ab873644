"""One of a server's models: its names, what it can do, and whether it is loaded and in use."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from octavo.model.loader import Model
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.async_engine import AsyncEngine
from octavo.server.engine.core import Load
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.runtime.startup import Runtime
from octavo.server.settings import ANY_NAME, EngineSettings, ModelSpec

Task: TypeAlias = Literal["chat", "completion", "embed", "rerank", "classify"]


class Description(NamedTuple):
    """What is said of a model, loaded or not. It holds nothing of the model itself."""

    tasks: list[Task]  # what it is made for, with the most fitting first
    weight_type: str
    context: int
    sampling_defaults: dict[str, Any]
    vision: bool  # whether it takes images


def describe(model: Model, request_builder: RequestBuilder) -> Description:
    """Describes a model that has been sized."""
    return _describe(model, request_builder.context, can_chat=request_builder.chat_format is not None)


def describe_unsized(model: Model, settings: EngineSettings) -> Description:
    """Describes a model that has only been read. Its context may yet be cut to what the memory holds."""
    context = min(settings.max_model_len or model.plan.context_length, model.plan.context_length)
    return _describe(model, context, can_chat="default" in model.tokenizer.chat_templates)


def _describe(model: Model, context: int, *, can_chat: bool) -> Description:
    tasks: list[Task] = ["rerank" if model.label_count == 1 else "classify"] if model.label_count else []
    if model.plan.generates:
        tasks += ["chat", "completion"] if can_chat else ["completion"]
    defaults = model.checkpoint.sampling_defaults
    sampling = {name: defaults.values[name] for name in SamplingParams.model_fields if name in defaults}
    return Description(
        tasks or ["embed"], weight_types(model.plan)[0], context, sampling, model.vision is not None
    )


@dataclass(eq=False)
class ServedModel:
    """A model that requests may name. While a server runs, only its event loop changes this."""

    spec: ModelSpec
    own_name: str
    location: Path | None = None  # its file or folder
    description: Description | None = None  # one that is found on demand has none until it has been read
    memory_share: int | None = None  # the bytes that it is sized for, so that the listed models fit together
    runtime: Runtime | None = None
    async_engine: AsyncEngine | None = None  # while it is loaded, and the registry is running
    memory: int = 0  # the bytes of the budget that it holds
    loads: int = 0
    users: int = 0  # requests in flight. While there are any, it is never unloaded.
    waiters: list["asyncio.Future[None]"] = field(default_factory=list)  # requests that wait to become users
    is_draining: bool = False  # it takes no new users, so that it can make room for another model
    # These three are times on the monotonic clock.
    wanted_since: float = 0.0
    kept_until: float = 0.0  # it does not drain before this
    last_used: float = field(default_factory=time.monotonic)
    _earlier_counts: Counter[str] = field(default_factory=Counter)  # of the runtimes that it has had

    @property
    def names(self) -> list[str]:
        """The names that it is listed under. The first is the one in the log and the metrics."""
        return [name for name in dict.fromkeys(self.spec.names) if name != ANY_NAME] or [self.own_name]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tasks(self) -> list[Task]:
        return self.description.tasks if self.description else []

    @property
    def load(self) -> Load:
        return self.async_engine.load if self.async_engine else Load(0, 0, 0)

    def attach(self, runtime: Runtime, memory: int) -> None:
        """Makes it a loaded model."""
        self.runtime = runtime
        self.memory = memory
        self.description = describe(runtime.model, runtime.request_builder)
        self.loads += 1
        self.last_used = time.monotonic()

    def detach(self) -> Runtime:
        """Makes it an unloaded model, and returns the runtime, which is still to be closed."""
        runtime = self.runtime
        assert runtime is not None
        self._earlier_counts = self.counts()
        self.runtime = None
        self.async_engine = None
        self.memory = 0
        self.is_draining = False
        return runtime

    def counts(self) -> Counter[str]:
        """Returns its engines' counters, since the server started. That is safe beside an engine's thread."""
        counts = self._earlier_counts.copy()
        if self.runtime is not None:
            engine = self.runtime.engine
            counts.update(
                prompt_tokens=engine.scheduler.prompt_tokens,
                prefix_hit_tokens=engine.scheduler.cached_tokens,
                generated_tokens=engine.generated,
                draft_tokens=engine.drafted,
                draft_tokens_accepted=engine.accepted,
                preemptions=engine.scheduler.preemptions,
            )
            if self.runtime.disk is not None:
                counts.update(kv_disk_pages_loaded=self.runtime.disk.loaded)
        return counts


class Lease(NamedTuple):
    """A request's hold on a loaded model. Keep none of it beyond the request, or its memory cannot return."""

    name: str  # for the reply
    model: ServedModel
    runtime: Runtime
    async_engine: AsyncEngine
