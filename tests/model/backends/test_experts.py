"""The variants of a mixture of experts on the cpu back end. The families' tests hold the reference itself."""

from contextlib import closing

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend
from octavo.model.plan.batch import Chunk
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops.experts import ClampedSwiGlu, Router
from octavo.model.weights.types import WEIGHT_TYPES
from tests.support.backends import INSTRUCTION_SETS, one_sequence
from tests.support.ops import VOCABULARY, compare, normal, rows, rows_exact_in_int8, stored, tensor

WIDTH = 19
SIZE = 21


def _experts(b, count, function, router, *, gated=True, **shapes):
    """Appends random experts. `shapes` names their other tensors. One token's scores are NaN."""
    scores = normal("scores", VOCABULARY, count)
    scores[4] = np.nan

    def matrices(name, *shape):
        return tuple(tensor(normal(f"{name}{n}", *shape) / 4) for n in range(count))

    gates = matrices("gate", SIZE, WIDTH) if gated else ()
    weights = [gates, matrices("up", SIZE, WIDTH), matrices("down", WIDTH, SIZE)]
    others = {name: tensor(normal(name, count, *shape)) for name, shape in shapes.items()}
    return b.experts(rows(b, "x", WIDTH), b.embed(tensor(scores)), weights, function, router, **others)


def _variants():
    """Sums experts like Nemotron's, in groups that fill no vector, and like gpt-oss's with scales."""
    b = PlanBuilder()
    router = Router(5, scoring="sigmoid", epsilon=0.1, factor=2.5, groups=4, groups_used=2)
    ungated = _experts(b, 36, "relu2", router, gated=False, selection_bias=())
    biases = {"gate_bias": (SIZE,), "up_bias": (SIZE,), "down_bias": (WIDTH,)}
    clamped = _experts(b, 36, ClampedSwiGlu(1.702, 1.5), Router(5), scales=(), **biases)
    b.select_rows(b.add(ungated, clamped))
    return b


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: isa.name)
def test_variants(isa):
    compare(_variants(), isa)


def _mxfp4(name, count):
    return tuple(stored(f"{name}{n}", WEIGHT_TYPES["MXFP4"], 64, 64) for n in range(count))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("in_mxfp4", ["gate and up", "down"])
def test_mxfp4_experts_agree_as_closely_as_floats_where_no_input_is_rounded(isa, in_mxfp4):
    b = PlanBuilder()
    count = 5
    identities = (tensor(np.eye(64)),) * count
    if in_mxfp4 == "down":  # every gate is 1, so the inputs reach it as they are
        weights = [(tensor(np.zeros((64, 64))),) * count, identities, _mxfp4("down", count)]
        function = "relu"
        biases = {
            "gate_bias": tensor(np.ones((count, 64))),
            "down_bias": tensor(normal("b", count, 64) * 1e3),
        }
    else:
        weights = [_mxfp4("gate", count), _mxfp4("up", count), identities]
        function = ClampedSwiGlu(1.702, 2e4)
        biases = {name: tensor(normal(name, count, 64) * 1e3) for name in ("gate_bias", "up_bias")}
    x = rows_exact_in_int8(b, 64)
    b.select_rows(b.experts(x, rows(b, "scores", count), weights, function, Router(2), **biases))
    compare(b, isa)


def test_a_row_has_the_same_bits_alone_and_in_a_batch():
    capacity = one_sequence(200)
    tokens = [n % VOCABULARY for n in range(200)]
    pages = range(capacity.pages)
    plan = _variants().finish(200)
    with closing(CpuBackend(plan, capacity, 2, INSTRUCTION_SETS[0])) as backend:
        together = backend.forward([Chunk(tokens, 0, pages, 200)]).copy()
        alone = [backend.forward([Chunk([token], 0, pages, 1)]).copy() for token in range(VOCABULARY)]
    assert np.array_equal(together, np.concatenate(alone)[tokens], equal_nan=True)


@pytest.mark.parametrize(
    ("router", "fits"),
    [
        (Router(8), True),
        (Router(9), False),
        (Router(4, groups=2, groups_used=1), True),
        (Router(5, groups=2, groups_used=1), False),
        (Router(1, groups=3, groups_used=1), False),
        (Router(1, groups=2, groups_used=3), False),
        (Router(1, groups=8, groups_used=4), False),
    ],
)
def test_which_routers_fit_eight_experts(router, fits):
    assert router.fits(8) is fits
