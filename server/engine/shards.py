"""Starts one rank of a sharded model, in agreement with the others."""

import os
import socket
from dataclasses import replace
from typing import NamedTuple

from octavo import __version__
from octavo.model.batch import Capacity
from octavo.model.fingerprint import sampled_fingerprint
from octavo.model.loader import Model, load_model, start_shard
from octavo.model.ranks import Ranks
from octavo.model.sharded import ShardedBackend
from octavo.model.sharding import Layout, shard_of
from octavo.server.engine import machine
from octavo.server.engine.runtime import Runtime, blueprint_for, free_memory
from octavo.server.engine.sizing import plan_capacity
from octavo.server.errors import SettingsError
from octavo.server.settings import EngineSettings


class _Facts(NamedTuple):
    """What a rank tells the first before any weights are loaded."""

    host: str
    cores: frozenset[int]
    must_match: dict[str, object]


def lead(name: str, settings: EngineSettings, layout: Layout, ranks: Ranks) -> Runtime:
    model, backend = _start(name, settings, layout, ranks)
    return blueprint_for(model, backend.capacity, settings).around(backend)


def follow(name: str, settings: EngineSettings, layout: Layout, ranks: Ranks) -> None:
    _start(name, settings, layout, ranks)[1].follow()


def _start(name: str, settings: EngineSettings, layout: Layout, ranks: Ranks) -> tuple[Model, ShardedBackend]:
    if ranks.size != layout.size:
        flags = "--tensor-parallel-size times --pipeline-parallel-size"
        raise SettingsError(f"{ranks.size} ranks were started, but {flags} is {layout.size}")
    model = load_model(name, settings.quantization, settings.tokenizer, settings.kv_cache_dtype)
    cores = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())
    must_match: dict[str, object] = {
        "version of Octavo": __version__,
        "--tensor-parallel-size": layout.tensor,
        "--backend": settings.backend,
        "--kv-cache-dtype": settings.kv_cache_dtype,
        "model or --quantization": sampled_fingerprint(model.plan),
    }
    own = _Facts(socket.gethostname(), cores, must_match)
    everyone = ranks.broadcast(_checked(ranks.gather(own)))
    neighbours = [each for each in everyone if each.host == own.host]

    # A page is spread over all the ranks, so the pool is as large as the smallest can hold.
    memory = free_memory() // len(neighbours)
    offers = ranks.gather(plan_capacity(shard_of(model.plan, layout, ranks.rank).plan, settings, memory))
    capacity = ranks.broadcast(_least(offers) if offers else None)
    assert capacity is not None
    model = model.limited_to(capacity.context)

    threads = settings.threads or max(
        1, machine.usable_cores() // sum(each.cores == cores for each in neighbours)
    )
    shard = shard_of(model.plan, layout, ranks.rank)
    backend = start_shard(settings.backend, shard.plan, capacity, threads, settings.instruction_set, ranks)
    return model, ShardedBackend(backend, shard, layout, model.plan.vocab_size, ranks)


def _checked(everyone: list[_Facts]) -> list[_Facts]:
    for rank, facts in enumerate(everyone):
        for what, value in everyone[0].must_match.items():
            if facts.must_match.get(what) != value:
                raise SettingsError(f"rank {rank}, on {facts.host}, has another {what} than rank 0")
    return everyone


def _least(offers: list[Capacity]) -> Capacity:
    return replace(
        offers[0], context=min(each.context for each in offers), pages=min(each.pages for each in offers)
    )
