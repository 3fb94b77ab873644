"""GET /stats. The engine's figures are read when somebody asks, so they cost a step nothing."""

import math
import time

import numpy as np
from fastapi import APIRouter

from octavo import __version__
from octavo.model.plan.batch import EMPTY_PAGE_BYTES, PAGE_SIZE
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.replies import Json
from octavo.server.runtime.registry.served import Description, ServedModel
from octavo.server.scheduling.caches.pool import MemoryBudget, SlotPool

router = APIRouter()

MAX_MAP_CELLS = 512
_FREE, _CACHED, _USED, _SHARED = range(4)  # a cell of several pages shows the highest of these
_STATE_NAMES = ("free", "cached", "used", "shared")
_STATE_LETTERS = ".cus"


@router.get("/stats")
async def stats(service: ServiceDep, model: str | None = None) -> Json:
    """Returns a model, its load and a map of each kind of its caches, for the page at /. That loads nothing.

    By default it is the model that a chat would go to.
    """
    registry = service.registry
    served, name = await registry.find(model, "chat")
    description = await registry.describe(served)
    fault = served.async_engine.fault if served.async_engine else None
    counts = served.counts()
    maps = _slot_maps(served)
    reply = {
        "version": __version__,
        "clock": time.monotonic(),
        "fault": fault.message if fault else None,
        "model": _model_info(served, description, name),
        "requests": {"running": served.load.running, "waiting": service.waiting_requests(served)},
        "tokens": {
            "prompt": counts["prompt_tokens"],
            "cached": counts["prefix_hit_tokens"],
            "generated": counts["generated_tokens"],
            "drafted": counts["draft_tokens"],
            "accepted": counts["draft_tokens_accepted"],
        },
        "pages": maps[0] if maps else None,
        "caches": maps,
    }
    if registry.has_several:
        loaded = {each.name: each.memory for each in registry.known() if each.runtime is not None}
        reply["memory"] = {"budget": registry.loader.budget, "models": loaded}
    return reply


def _slot_maps(model: ServedModel) -> list[Json]:
    if model.runtime is None:
        return []
    caches = model.runtime.engine.scheduler.caches
    pools = [pool for pool in caches.pools.values() if pool.slot_bytes != EMPTY_PAGE_BYTES]
    return [slot_map(pool, caches.budget) for pool in pools]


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


def _model_info(model: ServedModel, description: Description, name: str) -> Json:
    return {
        "id": name,
        "tasks": description.tasks,
        "vision": description.vision,
        "backend": model.runtime.engine.backend.description if model.runtime else None,
        "weight_type": description.weight_type,
        "context": description.context,
        "defaults": description.sampling_defaults,
    }
