"""The cpu back end checks each call against its kernel's signature, and each op against its kernels."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from octavo.model.backends.cpu import CpuBackend
from octavo.model.backends.cpu.kernels import rowwise
from octavo.model.backends.cpu.kernels.call import Call, IndexBuffer
from octavo.model.backends.cpu.kernels.kernel import F32Array, Kernel
from octavo.model.backends.cpu.kernels.transfer import Message, transfer
from octavo.model.errors import ModelError
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Buffer, Cost, Op, Rows
from tests.support.ops import CAPACITY, rows

OUT = Buffer("out", Rows.TOKENS, 8)
X = Buffer("x", Rows.TOKENS, 8)
UP = Buffer("up", Rows.TOKENS, 8)
WORDS = np.zeros(8, np.int64)
GOOD = {
    rowwise.select_rows: {"out": OUT, "x": X, "indices": np.zeros(4, np.int32), "width": 8},
    rowwise.scale: {"out": OUT, "x": X, "width": np.int64(8), "factor": 2},
    rowwise.activation: {"out": OUT, "x": X, "up": UP, "width": 8, "pieces": 1, "function": "silu"},
    transfer: {
        "mpi": WORDS,
        "num_rows": WORDS,
        "sched_yield": WORDS,
        "staged": (np.zeros((4, 8), np.float32),),
        "messages": (Message(0, 1, 8),),
    },
}


def plan_that_adds():
    b = PlanBuilder()
    b.select_rows(b.add(rows(b, "x", 8), rows(b, "y", 8)))
    return b.finish(CAPACITY.context)


def test_arrays_are_passed_in_the_kernels_order_and_not_the_callers():
    call = Call(rowwise.activation, function="silu", up=UP, width=8, pieces=1, x=X, out=OUT)
    assert call.arrays == [OUT, X, UP]


def test_calls_share_code_unless_a_constant_or_an_optional_array_differs():
    def specialization(**changes):
        return Call(rowwise.activation, **GOOD[rowwise.activation] | changes).specialization

    assert specialization(x=UP, up=X) == specialization()
    assert specialization(width=4) != specialization()
    assert specialization(up=None) != specialization()


@pytest.mark.parametrize("kernel", GOOD)
def test_every_argument_is_required(kernel):
    Call(kernel, **GOOD[kernel])
    for name in GOOD[kernel]:
        others = {other: value for other, value in GOOD[kernel].items() if other != name}
        with pytest.raises(TypeError, match=f"^kernel {kernel.__name__}: argument '{name}' is missing$"):
            Call(kernel, **others)


def test_an_extra_argument_is_refused():
    with pytest.raises(TypeError, match=r"^kernel scale: there is no argument 'bias'$"):
        Call(rowwise.scale, **GOOD[rowwise.scale], bias=X)


@pytest.mark.parametrize(
    ("kernel", "name", "value", "problem"),
    [
        (rowwise.select_rows, "indices", WORDS, "int32[], not int64[]"),
        (rowwise.select_rows, "indices", X, "int32[], not float32[]"),
        (rowwise.select_rows, "x", IndexBuffer("ids", Rows.TOKENS, 8), "float32[], not int32[]"),
        (rowwise.select_rows, "x", None, "float32[], not None"),
        (rowwise.select_rows, "width", 8.0, "int, not 8.0"),
        (rowwise.scale, "factor", X, "float, not float32[]"),
        (rowwise.activation, "up", 1.0, "float32[] or None, not 1.0"),
        (
            rowwise.activation,
            "function",
            "rule",
            "one of ('silu', 'gelu', 'gelu_tanh', 'tanh', 'relu', 'relu2', 'sigmoid', 'identity'), "
            "not 'rule'",
        ),
        (transfer, "staged", (X, WORDS), "a tuple of float32[], not (float32[], int64[])"),
        (transfer, "messages", ((0, 1, 8),), "a tuple of Message, not ((0, 1, 8))"),
    ],
)
def test_a_wrongly_typed_argument_is_refused(kernel, name, value, problem):
    with pytest.raises(TypeError) as raised:
        Call(kernel, **GOOD[kernel] | {name: value})
    assert str(raised.value) == f"kernel {kernel.__name__}: argument '{name}' must be {problem}"


def test_a_kernel_that_has_changed_under_its_call_fails_at_load(monkeypatch):
    def add(k: Kernel, out: F32Array, x: F32Array, residual: F32Array, *, width: int) -> None:
        pytest.fail("the kernel was emitted")

    monkeypatch.setattr(rowwise, "add", add)
    with pytest.raises(
        TypeError, match="kernel add: there is no argument 'y'; argument 'residual' is missing"
    ):
        CpuBackend(plan_that_adds(), CAPACITY, 1)


def test_an_op_with_no_kernel_is_refused_by_name():
    @dataclass(frozen=True)
    class Convolution(Op):
        x: Buffer

        input_fields = ("x",)
        weight_fields = {}
        caches = ()
        rows_independent = False
        cost = Cost()

    plan = plan_that_adds()
    *embeds, add, select_rows = plan.ops
    plan = replace(plan, ops=(*embeds, Convolution(add.out, add.x), select_rows))
    with pytest.raises(ModelError, match=r"--backend cpu.*unsupported op Convolution"):
        CpuBackend(plan, CAPACITY, 1)
