"""The convolution and the gated delta rule: against the reference, and under any batching."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend
from octavo.model.backends.reference import ReferenceBackend
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import CausalConv, GatedDeltaRule, Rows
from tests.model.backends.test_ops import target as target
from tests.support.ops import CAPACITY, PAGES, VOCABULARY, compare, normal, rows, tensor
from tests.support.tiny import seeded


def conv(b, x, taps, *, bias, silu):
    weight = tensor(normal("taps", x.width, taps))
    offsets = tensor(normal("bias", x.width)) if bias else None
    return b.append(CausalConv(b.like(x, "conv"), x, weight, offsets, silu))


def delta_rule(b, qkv, key_heads, key_size, value_heads, gate_scale=2.0):
    alpha = rows(b, "alpha", value_heads, gate_scale)
    beta = rows(b, "beta", value_heads, gate_scale)
    rates = tensor(-np.geomspace(0.01, 4, value_heads))
    biases = tensor(normal("alpha bias", value_heads))
    out = b.buffer("delta", Rows.TOKENS, qkv.width - 2 * key_heads * key_size)
    return b.append(GatedDeltaRule(out, qkv, alpha, beta, rates, biases, key_heads, key_size))


def test_causal_conv(target):
    """The width takes two whole jobs, and a third that ends within a vector."""
    b = PlanBuilder()
    x = conv(b, rows(b, "x", 533), 4, bias=True, silu=True)
    b.select_rows(conv(b, x, 7, bias=False, silu=False))
    compare(b, target)


@pytest.mark.parametrize("gate_scale", [2, 100], ids=["usual gates", "saturated gates"])
def test_gated_delta_rule(target, gate_scale):
    """Three value heads share each key head, and have whole tiles and part of one."""
    b = PlanBuilder()
    b.select_rows(delta_rule(b, rows(b, "qkv", 2 * 2 * 21 + 6 * 83), 2, 21, 6, gate_scale))
    compare(b, target)


def layer(x=None):
    b = PlanBuilder()
    table = normal("x", VOCABULARY, 2 * 20 + 2 * 70) if x is None else x
    b.select_rows(delta_rule(b, conv(b, b.embed(tensor(table)), 4, bias=False, silu=True), 1, 20, 2))
    return b.finish(CAPACITY.context)


@pytest.mark.parametrize("threads", [0, 1, 3], ids=["numpy", "1 thread", "3 threads"])
def test_chunks_runs_and_neighbours_change_no_bit(threads):
    plan = layer()
    capacity = replace(CAPACITY, states=5)
    tokens = seeded("text").randint(0, VOCABULARY, 100).tolist()

    def chunk(start, stop, **states):
        return Chunk(tokens[start:stop], start, PAGES[0], stop - start, **states)

    started = CpuBackend(plan, capacity, threads) if threads else ReferenceBackend(plan, capacity)
    with closing(started) as backend:
        whole = backend.forward([chunk(0, 100)]).copy()
        neighbour = Chunk([5, 6, 7], 0, PAGES[1], 3, state=4)
        # Slot 0 is dirty, and some runs are shorter than the convolution.
        first = backend.forward([neighbour, chunk(0, 41, saves=[(1, 0), (3, 1), (40, 2), (41, 3)])])
        assert np.array_equal(first[3:], whole[:41])
        for position in range(41, 45):
            assert np.array_equal(
                backend.forward([chunk(position, position + 1, state=3)])[0], whole[position]
            )
        # A state that is only read serves twice.
        for _ in range(2):
            forks = [chunk(3, 50, state=1, saves=[(50, 0)]), chunk(40, 100, state=2, saves=[(100, 3)])]
            assert np.array_equal(backend.forward(forks), np.vstack([whole[3:50], whole[40:]]))


def test_a_nan_stays_in_its_own_sequence():
    table = normal("x", VOCABULARY, 180)
    table[0] = np.nan
    with closing(CpuBackend(layer(table), CAPACITY, 1)) as backend:
        healthy = Chunk([3, 4], 0, PAGES[2], 2, state=1)
        out = backend.forward([Chunk([1, 0, *[2] * 6], 0, PAGES[1], 8), healthy])
        assert np.isnan(out).all(axis=1).tolist() == [False, *[True] * 7, False, False]
        assert np.isfinite(backend.forward([healthy._replace(state=0)])).all()
