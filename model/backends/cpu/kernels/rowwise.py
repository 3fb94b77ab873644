"""Kernels whose job is one row: norms, activations and the like.

Neighbours in the plan run back to back, while the row is in the cache.
"""

import math
from collections.abc import Iterator

from octavo.model.backends.cpu.kernels.kernel import F32Array, I32Array, Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.plan.ops import Nonlinearity


def add(k: Kernel, out: F32Array, x: F32Array, y: F32Array, *, width: int) -> None:
    """Computes out = x + y.

    Shapes: out, x and y [rows, width].
    Job: one row.
    Loops: vectors.
    """
    out_row = out.row(k.job)
    x_row = x.row(k.job)
    y_row = y.row(k.job)
    for at, count in k.vectors(width):
        k.store(out_row + at, k.load(x_row + at, count) + k.load(y_row + at, count), count)


def select_rows(k: Kernel, out: F32Array, x: F32Array, indices: I32Array, *, width: int) -> None:
    """Copies chosen rows: out[row] = x[indices[row]].

    Shapes: out [rows, width]; x [any number of rows, width]; indices [rows].
    Job: one row of out.
    Loops: vectors.
    """
    out_row = out.row(k.job)
    x_row = x.row(indices[k.job])
    for at, count in k.vectors(width):
        k.store(out_row + at, k.load(x_row + at, count), count)


def scale(k: Kernel, out: F32Array, x: F32Array, *, width: int, factor: float) -> None:
    """Computes out = x * factor.

    Shapes: out and x [rows, width].
    Job: one row.
    Loops: vectors.
    """
    _scale_run(k, out.row(k.job), x.row(k.job), width, k.floats(factor))


def scale_by_position(
    k: Kernel, out: F32Array, x: F32Array, factors: F32Array, positions: I32Array, *, width: int, period: int
) -> None:
    """Computes out = x * factors[position // period].

    Shapes: out and x [rows, width]; factors [the periods in the context]; positions [rows].
    Job: one row.
    Loops: vectors.
    """
    factor = (factors + positions[k.job] // period).broadcast(k.lanes)
    _scale_run(k, out.row(k.job), x.row(k.job), width, factor)


def _scale_run(k: Kernel, out: Pointer, x: Pointer, size: int, factor: Value) -> None:
    for at, count in k.vectors(size):
        k.store(out + at, k.load(x + at, count) * factor, count)


def norm(
    k: Kernel,
    out: F32Array,
    x: F32Array,
    affine: F32Array | None,
    *,
    width: int,
    size: int,
    weight_width: int,
    eps: float,
    centered: bool,
) -> None:
    """Applies RMSNorm, or LayerNorm if `centered`, to each `size` columns: the row, a head or a group.

    Shapes: out and x [rows, width]; affine [2 * weight_width], the weight and then the bias.
    Job: one row.
    Loops: heads, then a pass over the vectors for each of the mean, the variance and the output.
    """
    with k.loop(0, width, size) as start:
        out_run = out.row(k.job) + start
        for at, count, value in _normalized(k, x.row(k.job) + start, size, eps, centered):
            if affine:
                weight = affine + at if weight_width == size else affine + start + at
                value = k.multiply_add(value, k.load(weight, count), k.load(weight + weight_width, count))
            k.store(out_run + at, value, count)


def _normalized(
    k: Kernel, x: Pointer, size: int, eps: float, centered: bool
) -> Iterator[tuple[Value, int, Value]]:
    """Covers one normalized run with (start, count, values)."""
    if centered:
        total = Variable(k.floats(0))
        for at, count in k.vectors(size):
            total.set(total.get() + k.load(x + at, count))
        mean = total.get().sum() / size

    def deviation(at: Value, count: int) -> Value:
        value = k.load(x + at, count)
        return (value - mean).resized(count).resized(k.lanes) if centered else value  # spare lanes stay zero

    squares = Variable(k.floats(0))
    for at, count in k.vectors(size):
        value = deviation(at, count)
        squares.set(k.multiply_add(value, value, squares.get()))
    factor = k.floats(1) / k.sqrt(squares.get().sum() / size + eps)
    for at, count in k.vectors(size):
        yield at, count, deviation(at, count) * factor


def activation(
    k: Kernel,
    out: F32Array,
    x: F32Array,
    up: F32Array | None,
    *,
    width: int,
    pieces: int,
    function: Nonlinearity,
) -> None:
    """Computes out = function(x), times `up` if the activation is gated, as in SwiGLU and GeGLU.

    Shapes: out, x and up [rows, width].
    Job: one of a row's equal pieces.
    Loops: vectors.
    """
    row = k.job // pieces
    start = k.job % pieces * (width // pieces)
    out_row = out.row(row) + start
    x_row = x.row(row) + start
    up_row = up.row(row) + start if up else None
    for at, count in k.vectors(width // pieces):
        value = activate(k, function, k.load(x_row + at, count))
        k.store(out_row + at, value * k.load(up_row + at, count) if up_row else value, count)


def gate_heads(
    k: Kernel, out: F32Array, x: F32Array, up: F32Array, *, heads: int, size: int, function: Nonlinearity
) -> None:
    """Multiplies each head of `up` by function(x) of that head. With one head, that gates the whole row.

    Shapes: out and up [rows, heads * size]; x [rows, heads].
    Job: one row.
    Loops: heads, then vectors.
    """
    with k.loop(0, heads) as head:
        gate = activate(k, function, (x.row(k.job) + head).broadcast(k.lanes))
        _scale_run(k, out.row(k.job) + head * size, up.row(k.job) + head * size, size, gate)


def activate(k: Kernel, function: Nonlinearity, x: Value) -> Value:
    match function:
        case "identity":
            return x
        case "sigmoid":
            return k.floats(1) / (k.exp(x * -1.0) + 1.0)
        case "silu":
            return x / (k.exp(x * -1.0) + 1.0)
        case "tanh":
            return k.tanh(x)
        case "relu":
            return x.max(0.0)
        case "relu2":
            return x.max(0.0) * x.max(0.0)
        case "gelu":  # erfc by formula 7.1.26 of Abramowitz and Stegun, which is good to 1.5e-7
            t = k.floats(1) / k.multiply_add(x.max(x * -1.0), 0.3275911 / math.sqrt(2), 1.0)
            series = k.floats(1.061405429)
            for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0):
                series = k.multiply_add(series, t, coefficient)
            tail = series * k.exp(x * x * -0.5) * 0.5
            return x * tail.where(x < 0.0, k.floats(1) - tail)
        case "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
            factor = -2 * math.sqrt(2 / math.pi)
            return x / (k.exp(x * k.multiply_add(x * x, 0.044715 * factor, factor)) + 1.0)
