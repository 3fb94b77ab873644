"""Kernels whose job is one row. Neighbours in the plan run back to back, while the row is in the cache."""

import math

from octavo.model.backends.cpu.kernels.kernel import Kernel
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32
from octavo.model.plan.ops import Nonlinearity


def add(k: Kernel, width: int) -> None:
    out, x, y = (array.row(k.job) for array in k.arguments(F32, F32, F32))
    for at, n in k.vectors(width):
        k.store(out + at, k.load(x + at, n) + k.load(y + at, n), n)


def select_rows(k: Kernel, width: int) -> None:
    outs, xs, chosen = k.arguments(F32, F32, I32)
    out, x = outs.row(k.job), xs.row(chosen[k.job])
    for at, n in k.vectors(width):
        k.store(out + at, k.load(x + at, n), n)


def scale(k: Kernel, width: int, factor: float) -> None:
    out, x = (array.row(k.job) for array in k.arguments(F32, F32))
    for at, n in k.vectors(width):
        k.store(out + at, k.load(x + at, n) * factor, n)


def norm(k: Kernel, row_width: int, width: int, eps: float, centered: bool) -> None:
    outs, xs, affine = k.arguments(F32, F32, F32)  # affine: the weight, then the bias
    with k.loop(0, row_width, width) as start:
        _norm(k, outs.row(k.job) + start, xs.row(k.job) + start, affine, width, eps, centered)


def _norm(
    k: Kernel, out: Pointer, x: Pointer, affine: Pointer, width: int, eps: float, centered: bool
) -> None:
    if centered:
        total = Variable(k.floats(0))
        for at, n in k.vectors(width):
            total.set(total.get() + k.load(x + at, n))
        mean = total.get().sum() / width

    def deviation(at: Value, n: int) -> Value:
        value = k.load(x + at, n)
        return (value - mean).resized(n).resized(k.lanes) if centered else value  # spare lanes stay zero

    squares = Variable(k.floats(0))
    for at, n in k.vectors(width):
        value = deviation(at, n)
        squares.set(k.multiply_add(value, value, squares.get()))
    factor = k.floats(1) / k.sqrt(squares.get().sum() / width + eps)
    for at, n in k.vectors(width):
        weight, bias = k.load(affine + at, n), k.load(affine + width + at, n)
        k.store(out + at, k.multiply_add(deviation(at, n) * factor, weight, bias), n)


def activation(k: Kernel, width: int, function: Nonlinearity, gated: bool) -> None:
    out, x, *up = (array.row(k.job) for array in k.arguments(*[F32] * (3 if gated else 2)))
    for at, n in k.vectors(width):
        value = _activate(k, function, k.load(x + at, n))
        k.store(out + at, value * k.load(up[0] + at, n) if gated else value, n)


def _activate(k: Kernel, function: Nonlinearity, x: Value) -> Value:
    match function:
        case "silu":
            return x / (k.exp(x * -1.0) + 1.0)
        case "tanh":
            return k.tanh(x)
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


def rotary(k: Kernel, width: int, head_size: int, pairs: int) -> None:
    outs, xs, table, positions = k.arguments(F32, F32, F32, I32)  # table: [context, cos or sin, pairs]
    angles = table.row(positions[k.job])
    with k.loop(0, width, head_size) as head:
        out, x = outs.row(k.job) + head, xs.row(k.job) + head
        for at, n in k.vectors(pairs):
            cos, sin = k.load(angles + at, n), k.load(angles + pairs + at, n)
            a, b = k.load(x + at, n), k.load(x + pairs + at, n)
            k.store(out + at, a * cos - b * sin, n)
            k.store(out + pairs + at, a * sin + b * cos, n)
        for at, n in k.vectors(head_size - 2 * pairs):
            k.store(out + 2 * pairs + at, k.load(x + 2 * pairs + at, n), n)
