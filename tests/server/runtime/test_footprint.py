"""Whichever kind of cache fills the budget, a rank or a GPU stays within its own memory."""

import pytest

from octavo.model.distributed.sharding import Layout, shard_of
from octavo.model.loader import load_model
from octavo.server.runtime.sizing import plan_capacity
from octavo.server.settings import EngineSettings
from tests.support import tiny

FREE_BYTES = 4_000_000  # of which the caches get a quarter


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return load_model(str(tiny.write_model(tmp_path_factory.mktemp("lfm3"), "lfm3"))).plan


def bytes_when_full(plan, held, **settings):
    """What each kind takes in the part of the plan that is held, once all of its slots are written."""
    memory = FREE_BYTES + sum(tensor.nbytes for tensor in held.tensors())
    capacity = plan_capacity(plan, EngineSettings(**settings), memory, held)
    sizes = dict.fromkeys(map(capacity.kind_of, held.caches), 0)
    for cache in held.caches:
        sizes[capacity.kind_of(cache)] += cache.slot_bytes * capacity.slots(capacity.kind_of(cache))
    return sizes


@pytest.mark.parametrize("layout", [Layout(tensor=2), Layout(pipeline=2), Layout(pipeline=5)])
def test_a_ranks_largest_kind_gets_its_share_of_the_memory(plan, layout):
    for rank in range(layout.size):
        sizes = bytes_when_full(plan, shard_of(plan, layout, rank).plan)
        assert 0.98 * FREE_BYTES / 4 < max(sizes.values()) <= FREE_BYTES / 4


def test_a_gpus_kinds_divide_that_share(plan):
    sizes = bytes_when_full(plan, plan, backend="webgpu")
    assert set(sizes) == {"full", "recurrent"}
    assert 0.98 * FREE_BYTES / 4 < sum(sizes.values()) <= FREE_BYTES / 4
