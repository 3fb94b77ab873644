"""Starts one rank of a sharded model, in agreement with the others."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from octavo import __version__
from octavo.model.distributed.backend import ShardedBackend
from octavo.model.distributed.mpi import Ranks
from octavo.model.distributed.sharding import Layout, shard_of
from octavo.model.errors import ModelError
from octavo.model.loader import load_model, start_shard
from octavo.model.plan import Plan
from octavo.model.plan.batch import Capacity
from octavo.model.plan.passes.fingerprint import sampled_fingerprint
from octavo.server.errors import SettingsError
from octavo.server.runtime import machine
from octavo.server.runtime.kv_type import wanted_kv_type
from octavo.server.runtime.params import with_sampling_defaults
from octavo.server.runtime.sizing import plan_capacity
from octavo.server.runtime.startup import EngineConfig, Runtime, engine_config_for, free_memory
from octavo.server.settings import EngineSettings


class _RankInfo(NamedTuple):
    """What a rank tells the others before any weights are loaded."""

    host: str
    cores: frozenset[int]
    must_match: dict[str, object]


def lead(name: str, settings: EngineSettings, layout: Layout, ranks: Ranks) -> Runtime:
    """Starts rank 0, which serves the requests."""
    engine_config, backend = _start(name, settings, layout, ranks)
    assert engine_config is not None
    return engine_config.build(backend)


def follow(name: str, settings: EngineSettings, layout: Layout, ranks: Ranks) -> None:
    """Starts any other rank, and runs rank 0's steps on it until the server ends."""
    _start(name, settings, layout, ranks)[1].follow()


def _start(
    name: str, settings: EngineSettings, layout: Layout, ranks: Ranks
) -> tuple[EngineConfig | None, ShardedBackend]:
    """Starts this rank's back end. Only rank 0 gets an engine's configuration."""
    kv_types = ranks.share(wanted_kv_type(settings))  # so that "auto" comes to the same on unlike CPUs
    with _failing_together(ranks):
        if ranks.size != layout.size:
            flags = "--tensor-parallel-size times --pipeline-parallel-size"
            raise SettingsError(f"the number of ranks is {ranks.size}, but {flags} is {layout.size}")
        if settings.draft_model:
            raise SettingsError("--draft-model cannot be used with shards")
        if settings.mmproj:
            raise SettingsError("--mmproj cannot be used with shards, which run no vision tower")
        model = load_model(
            name,
            settings.quantization,
            settings.tokenizer,
            "f16" if "f16" in kv_types else wanted_kv_type(settings),
            revision=settings.revision,
            lora=settings.lora,
        )
        model = with_sampling_defaults(model, settings)
    cores = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())
    must_match: dict[str, object] = {
        "version of Octavo": __version__,
        "--tensor-parallel-size": layout.tensor,
        "--backend": settings.backend,
        "--kv-cache-dtype": settings.kv_cache_dtype,
        "model or --quantization": sampled_fingerprint(model.plan),
    }
    own = _RankInfo(socket.gethostname(), cores, must_match)
    all_ranks = ranks.share(own)
    neighbours = [each for each in all_ranks if each.host == own.host]

    with _failing_together(ranks):
        _check_same(all_ranks)
        memory = free_memory(len(neighbours))
        offer = plan_capacity(model.plan, settings, memory, shard_of(model.plan, layout, ranks.rank).plan)
    # A slot is spread over all the ranks, so the budget is as large as the smallest can hold.
    capacity = _smallest_capacity(ranks.share(offer), model.plan)
    model = replace(model.limited_to(capacity.context), why_no_vision="shards run no vision tower")
    with _failing_together(ranks):
        engine_config = None if ranks.rank else engine_config_for(model, capacity, settings)

    threads = settings.threads or max(
        1, machine.usable_cores() // sum(each.cores == cores for each in neighbours)
    )
    shard = shard_of(model.plan, layout, ranks.rank)
    with _failing_together(ranks):
        backend = start_shard(
            settings.backend, shard.plan, capacity, threads, settings.instruction_set, ranks
        )
    return engine_config, ShardedBackend(backend, shard, layout, model.plan.vocab_size, ranks)


@contextmanager
def _failing_together(ranks: Ranks) -> Iterator[None]:
    """Makes all ranks leave if any fails in the block, and rank 0 say why. The block may send no message."""
    own = ""
    try:
        yield
    except (ModelError, SettingsError) as error:
        own = str(error)
    hosts, faults = zip(*ranks.share((socket.gethostname(), own)), strict=True)
    for rank, fault in enumerate(faults):
        if fault:
            ranks.close()
            if ranks.rank:
                raise SystemExit(1)
            raise SettingsError(fault if len(set(faults)) == 1 else f"rank {rank}, on {hosts[rank]}: {fault}")


def _check_same(all_ranks: list[_RankInfo]) -> None:
    for rank, info in enumerate(all_ranks):
        for what, value in all_ranks[0].must_match.items():
            if info.must_match.get(what) != value:
                raise SettingsError(f"rank {rank}, on {info.host}, has another {what} than rank 0")


def _smallest_capacity(offers: list[Capacity], plan: Plan) -> Capacity:
    budget = min(each.cache_bytes or each.pages * each.slot_bytes(plan.caches)["full"] for each in offers)
    capacity = replace(offers[0], context=min(each.context for each in offers))
    return capacity.with_budget(budget, capacity.slot_bytes(plan.caches))
