"""GET /stats. The engine's figures are read when somebody asks, so they cost a step nothing."""

import math
import time

import numpy as np
from fastapi import APIRouter

from octavo import __version__
from octavo.model.plan.batch import EMPTY_PAGE_BYTES, PAGE_SIZE
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.api.service import Service, ServiceDep
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.protocol.replies import Json
from octavo.server.runtime.startup import Runtime
from octavo.server.scheduling.caches.pool import MemoryBudget, SlotPool

router = APIRouter()

MAX_MAP_CELLS = 512
_FREE, _CACHED, _USED, _SHARED = range(4)  # a cell of several pages shows the highest of these
_STATE_NAMES = ("free", "cached", "used", "shared")
_STATE_LETTERS = ".cus"


@router.get("/stats")
async def stats(service: ServiceDep) -> Json:
    """Returns the model, the load and a map of each kind of cache, for the page at /."""
    engine = service.runtime.engine
    load = service.async_engine.load
    fault = service.async_engine.fault
    caches = engine.scheduler.caches
    maps = [
        slot_map(pool, caches.budget) for pool in caches.pools.values() if pool.slot_bytes != EMPTY_PAGE_BYTES
    ]
    return {
        "version": __version__,
        "clock": time.monotonic(),
        "fault": fault.message if fault else None,
        "model": _model_info(service),
        "requests": {"running": load.running, "waiting": max(0, service.open_requests - load.running)},
        "tokens": {
            "prompt": engine.scheduler.prompt_tokens,
            "cached": engine.scheduler.cached_tokens,
            "generated": engine.generated,
            "drafted": engine.drafted,
            "accepted": engine.accepted,
        },
        "pages": maps[0],
        "caches": maps,
    }


def slot_map(pool: SlotPool, budget: MemoryBudget) -> Json:
    """Counts a pool's slots in each state, and draws them as a string with a letter for each cell.

    The map has only the slots that have ever been used. They come first, and may be a sliver of the pool.
    """
    num_touched, ref_counts, free_slots = pool.occupancy()
    per_cell = max(1, math.ceil(num_touched / MAX_MAP_CELLS))
    num_cells = math.ceil(num_touched / per_cell)
    states = np.full(num_cells * per_cell, _FREE, np.uint8)
    states[:num_touched] = _CACHED  # by elimination, since these can be far too many to list
    states[free_slots] = _FREE
    is_shared = np.fromiter(ref_counts.values(), np.intp) > 1
    states[np.fromiter(ref_counts, np.intp)] = np.where(is_shared, _SHARED, _USED)
    counts = np.bincount(states[:num_touched], minlength=len(_STATE_NAMES))
    # What the other kinds take is not free.
    others = sum(
        (each.num_held + each.num_cached) * each.slot_bytes for each in budget.pools if each is not pool
    )
    counts[_FREE] = max(0, (budget.size - others) // pool.slot_bytes - counts[_CACHED:].sum())
    return {
        "kind": pool.kind,
        "slot_bytes": pool.slot_bytes,
        "total": int(counts.sum()),
        "tokens_per_page": PAGE_SIZE,
        **dict(zip(_STATE_NAMES, counts.tolist(), strict=True)),
        "pages_per_cell": per_cell,
        "map": "".join(_STATE_LETTERS[state] for state in states.reshape(-1, per_cell).max(axis=1)),
    }


def _model_info(service: Service) -> Json:
    runtime = service.runtime
    defaults = runtime.model.checkpoint.sampling_defaults
    return {
        "id": service.model_name(None),
        "tasks": _tasks(runtime),
        "backend": runtime.engine.backend.description,
        "weight_type": weight_types(runtime.model.plan)[0],
        "context": runtime.request_builder.context,
        "defaults": {name: defaults.values[name] for name in SamplingParams.model_fields if name in defaults},
    }


def _tasks(runtime: Runtime) -> list[str]:
    """Lists what the model is made for, with the most fitting first."""
    model = runtime.model
    tasks = ["rerank" if model.label_count == 1 else "classify"] if model.label_count else []
    if model.plan.generates:
        tasks += ["chat", "completion"] if runtime.request_builder.chat_format else ["completion"]
    return tasks or ["embed"]
