"""GET /stats. The engine's figures are read when somebody asks, so they cost a step nothing."""

import time

import numpy as np
from fastapi import APIRouter

from octavo import __version__
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.api.replies import Json
from octavo.server.api.service import Served, Service
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.runtime.startup import Runtime
from octavo.server.scheduling.caches.paged import KVCacheManager

router = APIRouter()

MOST_CELLS = 512
_FREE, _CACHED, _USED, _SHARED = range(4)  # a cell of several pages shows the highest of these
_STATES, _LETTERS = ("free", "cached", "used", "shared"), ".cus"


@router.get("/stats")
async def stats(service: Served) -> Json:
    """The model, the load and a map of the KV pool, for the page at /."""
    engine, load, fault = service.runtime.engine, service.async_engine.load, service.async_engine.fault
    return {
        "version": __version__,
        "clock": time.monotonic(),
        "fault": fault.message if fault else None,
        "model": _model(service),
        "requests": {"running": load.running, "waiting": max(0, service.open_requests - load.running)},
        "tokens": {
            "prompt": engine.scheduler.prompt_tokens,
            "cached": engine.scheduler.cached_tokens,
            "generated": engine.generated,
            "drafted": engine.drafted,
            "accepted": engine.accepted,
        },
        "pages": page_map(engine.scheduler.pages),
    }


def page_map(pages: KVCacheManager) -> Json:
    """Maps only the pages that have ever been used. They come first, and may be a sliver of the pool."""
    touched, holders, blank = pages.snapshot()
    per_cell = max(1, -(-touched // MOST_CELLS))
    states = np.full(-(-touched // per_cell) * per_cell, _FREE, np.uint8)
    states[:touched] = _CACHED  # by elimination, since these can be far too many to list
    states[blank] = _FREE
    is_shared = np.fromiter(holders.values(), np.intp) > 1
    states[np.fromiter(holders, np.intp)] = np.where(is_shared, _SHARED, _USED)
    counts = np.bincount(states[:touched], minlength=len(_STATES))
    counts[_FREE] += pages.size - touched
    return {
        "total": pages.size,
        "tokens_per_page": PAGE_SIZE,
        **dict(zip(_STATES, counts.tolist(), strict=True)),
        "pages_per_cell": per_cell,
        "map": "".join(_LETTERS[state] for state in states.reshape(-1, per_cell).max(axis=1)),
    }


def _model(service: Service) -> Json:
    runtime = service.runtime
    stated = runtime.model.checkpoint.sampling_defaults
    return {
        "id": service.model_name(None),
        "tasks": _tasks(runtime),
        "backend": runtime.engine.backend.description,
        "weight_type": weight_types(runtime.model.plan)[0],
        "context": runtime.request_builder.context,
        "defaults": {name: stated.values[name] for name in SamplingParams.model_fields if name in stated},
    }


def _tasks(runtime: Runtime) -> list[str]:
    """What the model is made for, with the most fitting first."""
    if runtime.model.plan.generates:
        return ["chat", "completion"] if runtime.request_builder.chat_format else ["completion"]
    if runtime.model.label_count:
        return ["rerank" if runtime.model.label_count == 1 else "classify"]
    return ["embed"]
