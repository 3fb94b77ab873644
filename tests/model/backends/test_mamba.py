"""The selective scan of Mamba-2: against the reference, and under any batching."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from octavo.model.backends.cpu import CpuBackend, isa
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import MambaScan, MambaSizes, Rows
from tests.model.backends.test_ops import target as target
from tests.support.ops import CAPACITY, PAGES, VOCABULARY, compare, normal, rows, tensor
from tests.support.tiny import seeded

# Two groups of three heads. A head has a whole strip and part of one, and each has whole tiles and a part.
SIZES = MambaSizes(heads=6, head_size=83, state_size=21, groups=2)


def scan(dt, **limits):
    """The heads range from one that forgets almost nothing to one that forgets almost all at each token."""
    b = PlanBuilder()
    xbc = rows(b, "xbc", SIZES.xbc_width)
    steps = b.embed(tensor(dt))
    a = tensor(-np.geomspace(0.001, 100, SIZES.heads))
    dt_bias, d = (tensor(normal(name, SIZES.heads)) for name in ("dt_bias", "d"))
    out = b.buffer("scan", Rows.TOKENS, SIZES.inner_width)
    b.select_rows(b.append(MambaScan(out, xbc, steps, dt_bias, a, d, SIZES, **limits)))
    return b


def random_dt(scale=2.0):
    return normal("dt", VOCABULARY, SIZES.heads) * scale


def test_mamba_scan(target):
    compare(scan(random_dt()), target)


def test_steps_are_kept_within_their_limits():
    compare(scan(random_dt(100), min_step=0.05, max_step=30.0), isa.supported()[0])


def test_chunks_runs_neighbours_and_threads_change_no_bit():
    plan = scan(random_dt()).finish(CAPACITY.context)
    capacity = replace(CAPACITY, states=5)
    tokens = seeded("text").randint(0, VOCABULARY, 100).tolist()

    def chunk(start, stop, **states):
        return Chunk(tokens[start:stop], start, PAGES[0], stop - start, **states)

    with closing(CpuBackend(plan, capacity, 1)) as backend:
        whole = backend.forward([chunk(0, 100)]).copy()
        singly = [backend.forward([chunk(at, at + 1)]).copy() for at in range(100)]
        assert np.array_equal(np.vstack(singly), whole)
    with closing(CpuBackend(plan, capacity, 3)) as backend:
        neighbour = Chunk([5, 6, 7], 0, PAGES[1], 0, state=4)
        cut = backend.forward([neighbour, chunk(0, 60, saves=[(3, 1), (41, 2), (60, 3)])])
        assert np.array_equal(cut, whole[:60])
        forks = [chunk(3, 50, state=1, saves=[(50, 0)]), chunk(41, 100, state=2)]
        assert np.array_equal(backend.forward(forks), np.vstack([whole[3:50], whole[41:]]))


def test_a_nan_in_a_step_reaches_only_the_rest_of_its_own_sequence():
    dt = random_dt()
    dt[0] = np.nan
    with closing(CpuBackend(scan(dt).finish(CAPACITY.context), CAPACITY, 1)) as backend:
        healthy = Chunk([3, 4], 0, PAGES[2], 2, state=1)
        out = backend.forward([Chunk([1, 0, 2], 0, PAGES[1], 3), healthy])
        assert np.isnan(out).all(axis=1).tolist() == [False, True, True, False, False]
        assert np.isfinite(backend.forward([healthy._replace(state=0)])).all()
