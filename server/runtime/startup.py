"""Loads a model, sizes its KV cache, and puts its back end, engine and request builder together."""

import logging
import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jinja2 import TemplateSyntaxError

from octavo.model.backends import Backend, SharedThreads
from octavo.model.backends.tower import Tower
from octavo.model.formats.files import read_text
from octavo.model.loader import Model, expand_user, load_model, start_backend, start_tower
from octavo.model.plan import Plan
from octavo.model.plan.batch import Capacity
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes
from octavo.server.engine.core import Engine
from octavo.server.engine.draft_model import DraftModel
from octavo.server.errors import SettingsError
from octavo.server.progress import ProgressCallback, progress_bar
from octavo.server.runtime import machine
from octavo.server.runtime.draft import DraftConfig, prepare_draft
from octavo.server.runtime.kv_type import wanted_kv_type
from octavo.server.runtime.params import with_sampling_defaults
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.runtime.sizing import cache_bytes, plan_capacity, resident_weight_bytes
from octavo.server.runtime.vision import (
    no_room_for_tower,
    shortest_step,
    tower_runner,
    vision_bytes,
    without_room_for_tower,
)
from octavo.server.scheduling.caches.disk import DiskCache
from octavo.server.scheduling.caches.page_files import private_folder
from octavo.server.settings import EngineSettings
from octavo.server.text.templating.chat_format import ChatFormat
from octavo.server.text.templating.template import ChatTemplate

log = logging.getLogger("octavo")

WORKING_BYTES = 150_000_000  # what compiling, buffers and the HTTP server are still to take


@dataclass(frozen=True)
class Runtime:
    """A model that is ready to serve."""

    model: Model
    request_builder: RequestBuilder
    engine: Engine
    disk: DiskCache | None = None

    def close(self) -> None:
        if self.disk is not None:
            self.disk.close()
        self.request_builder.close()
        if self.engine.tower:
            self.engine.tower.close()
        if self.engine.draft_model:
            self.engine.draft_model.backend.close()
        self.engine.backend.close()


@dataclass(frozen=True)
class EngineConfig:
    """All that a runtime is built from, checked and sized. The slow work, on the weights, is still to do."""

    model: Model
    request_builder: RequestBuilder
    capacity: Capacity
    settings: EngineSettings
    page_folder: Path | None
    draft: DraftConfig | None = None

    @property
    def memory(self) -> int:
        """The bytes that the runtime's weights and caches take when the caches are full."""
        plan = self.model.plan
        own = resident_weight_bytes(plan, self.settings.backend) + cache_bytes(plan, self.capacity)
        return own + vision_bytes(self.model.vision, self.settings) + (self.draft.memory if self.draft else 0)

    def start(self, *, progress: bool = False, beside: SharedThreads | None = None) -> Runtime:
        """Starts the back end, which reads the weights, and builds the runtime on it.

        `beside` is the threads of a server that has several models.
        """
        model = self.model
        settings = self.settings
        threads = settings.threads or machine.usable_cores()
        tower = None
        draft_model = None
        with ExitStack() as started:  # a server with other models goes on if this one fails
            with progress_bar("Loading", shown=progress) as report:
                plan = _with_progress(model.plan, report)
                backend = start_backend(
                    settings.backend, plan, self.capacity, threads, settings.instruction_set, beside
                )
                started.callback(backend.close)
            if model.vision:
                with progress_bar("Loading the vision tower", shown=progress) as report:
                    plan = _with_progress(model.vision.plan, report)
                    tower = start_tower(replace(model.vision, plan=plan), backend)
                    started.callback(tower.close)
            if self.draft:
                with progress_bar("Loading the draft model", shown=progress) as report:
                    plan = _with_progress(self.draft.model.plan, report)
                    drafter = start_backend(
                        settings.backend,
                        plan,
                        self.draft.capacity,
                        threads,
                        settings.instruction_set,
                        backend,
                    )
                    started.callback(drafter.close)
                draft_model = DraftModel(
                    drafter,
                    self.draft.model,
                    model.plan.vocab_size,
                    prefix_cache=not settings.no_prefix_cache,
                )
            runtime = self.build(backend, draft_model, tower)
            started.pop_all()
        return runtime

    def build(
        self, backend: Backend, draft_model: DraftModel | None = None, tower: Tower | None = None
    ) -> Runtime:
        """Builds the runtime on a back end that has started."""
        model = self.model
        settings = self.settings
        if backend.warning:
            log.warning("%s", backend.warning)
        disk = None
        if self.page_folder:
            cap = settings.kv_cache_dir_mb * 10**6
            disk = DiskCache(self.page_folder, cap, backend, tower.fingerprint() if tower else b"")
        runner = (
            tower_runner(tower, model.vision, self.capacity, settings, disk)
            if tower and model.vision
            else None
        )
        engine = Engine(
            backend,
            model,
            not settings.no_prefix_cache,
            not settings.no_speculation,
            disk,
            draft_model,
            runner,
        )
        return Runtime(model, self.request_builder, engine, disk)


def prepare_runtime(name: str, settings: EngineSettings) -> EngineConfig:
    """Loads and sizes a model, short of reading its weights. Raises ModelError or SettingsError."""
    return size_runtime(read_model(name, settings), settings, free_memory())


def read_model(name: str, settings: EngineSettings, *, downloads: bool = True) -> Model:
    """Reads and checks a model as the settings say, short of reading its weights."""
    model = load_model(
        name,
        settings.quantization,
        settings.tokenizer,
        wanted_kv_type(settings),
        revision=settings.revision,
        downloads=downloads,
        lora=settings.lora,
        vision=not settings.why_no_vision,
        mmproj=settings.mmproj,
        image_max_tokens=settings.image_max_tokens,
    )
    model = with_sampling_defaults(model, settings)
    return replace(model, why_no_vision=settings.why_no_vision or model.why_no_vision)


def size_runtime(
    model: Model, settings: EngineSettings, memory: int, *, downloads: bool = True
) -> EngineConfig:
    """Sizes a model, and any that drafts for it, for `memory` bytes. It may leave out a vision tower."""
    draft = None
    taken = vision_bytes(model.vision, settings)
    if settings.draft_model:
        draft = prepare_draft(settings.draft_model, model, settings, memory - taken, downloads=downloads)
        taken += draft.memory
    try:
        capacity = plan_capacity(
            model.plan,
            settings,
            max(0, memory - taken),
            address_space=_free_address_space(taken),
            shortest_step=shortest_step(model.vision),
        )
    except SettingsError:
        if model.vision is None:
            raise
        if model.text_alone is None:
            # This raises any fault that the text model has by itself.
            plan_capacity(model.plan, settings, max(0, memory - (draft.memory if draft else 0)))
            raise no_room_for_tower(model.vision, settings, memory) from None
        text = without_room_for_tower(model.text_alone, vision_bytes(model.vision, settings))
        return size_runtime(with_sampling_defaults(text, settings), settings, memory, downloads=downloads)
    return replace(engine_config_for(model.limited_to(capacity.context), capacity, settings), draft=draft)


def free_memory(processes: int = 1) -> int:
    """Returns the bytes for weights and KV pages that each of this many new processes may take."""
    return max(0, machine.available_memory() // processes - WORKING_BYTES)


def _free_address_space(taken: int) -> int | None:
    room = machine.available_address_space()
    return None if room is None else room - WORKING_BYTES - taken


def engine_config_for(model: Model, capacity: Capacity, settings: EngineSettings) -> EngineConfig:
    request_builder = RequestBuilder(model, chat_format(model, settings), capacity.context, settings)
    if settings.kv_cache_dir and not model.plan.causal:
        raise SettingsError("--kv-cache-dir is of no use to this model, an encoder, which shares no prefixes")
    page_folder = private_folder(expand_user(settings.kv_cache_dir)) if settings.kv_cache_dir else None
    return EngineConfig(model, request_builder, capacity, settings, page_folder)


def start_runtime(name: str, settings: EngineSettings, *, progress: bool = False) -> Runtime:
    return prepare_runtime(name, settings).start(progress=progress)


def _with_progress(plan: Plan, report: ProgressCallback) -> Plan:
    """Returns the same plan, with weights that report how many of their bytes have been read."""
    resident = plan.resident_tensors()
    total = sum(tensor.nbytes for tensor in resident)
    done = 0
    lock = threading.Lock()

    def read(tensor: Tensor, start: int, stop: int) -> Bytes:
        nonlocal done
        rows = tensor.read(start, stop)
        with lock:
            done += rows.nbytes
            report(done, total)
        return rows

    return plan.with_tensors({each: replace(each, read=partial(read, each)) for each in resident})


def _template_source(setting: str | None) -> str | None:
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    return read_text(expand_user(setting))


def chat_format(model: Model, settings: EngineSettings) -> ChatFormat | None:
    """Compiles and probes the chat template, if there is one."""
    own = _template_source(settings.chat_template)
    seconds = settings.max_template_seconds
    tokenizer = model.tokenizer
    sources = tokenizer.chat_templates if own is None else {"default": own}
    try:
        templates = {name: ChatTemplate(source, tokenizer.roles, seconds) for name, source in sources.items()}
        if "default" not in templates:
            return None
        placeholder = model.vision.placeholder if model.vision else ""
        return ChatFormat(templates, tokenizer, settings.reply_format, placeholder)
    except TemplateSyntaxError as error:
        fault = f"not valid Jinja at line {error.lineno}: {error.message}"
        if own is not None:
            raise SettingsError("--chat-template is", fault) from None
        log.warning("Chat is off until you give --chat-template, because the model's own is %s", fault)
        return None
