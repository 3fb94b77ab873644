"""What the ops that work on one row at a time compute."""

import math
from typing import cast

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import ops
from octavo.model.plan.ops import Nonlinearity, Op
from octavo.model.weights.types import Floats


def embed(op: ops.Embed, step: Step) -> Floats:
    indices: NDArray[np.int32] = getattr(step.batch, op.index)
    return step[op.table][indices]


def norm(op: ops.Norm, step: Step) -> Floats:
    x = step[op.x].reshape(-1, op.size)
    if op.centered:
        x = x - x.mean(axis=-1, keepdims=True)
    rms: Floats = np.sqrt((x * x).mean(axis=-1, keepdims=True) + op.eps)
    out: Floats = x / rms
    if op.weight is not None:
        out = out.reshape(-1, op.weight.columns) * step[op.weight]
    if op.bias is not None:
        out = out + step[op.bias]
    return out.reshape(-1, op.x.width)


def linear(op: ops.Linear, step: Step) -> Floats:
    out = step[op.x] @ step[op.weight].T
    return out if op.bias is None else out + step[op.bias]


def activation(op: ops.Activation, step: Step) -> Floats:
    activated = activate(op.function, step[op.x])
    if op.up is None:
        return activated
    return np.repeat(activated, op.up.width // op.x.width, axis=1) * step[op.up]


def activate(function: Nonlinearity, x: Floats) -> Floats:
    match function:
        case "identity":
            return x
        case "sigmoid":
            return cast(Floats, 1 / (1 + np.exp(-x)))
        case "tanh":
            return np.tanh(x)
        case "relu":
            return np.maximum(x, 0)
        case "relu2":
            return np.square(np.maximum(x, 0))
        # The rest are x times a gate between 0 and 1.
        case "gelu":
            gate = (1 + np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2)).astype(np.float32)) / 2
        case "silu":
            gate = activate("sigmoid", x)
        case "gelu_tanh":
            gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    return cast(Floats, x * gate)


def scale(op: ops.Scale, step: Step) -> Floats:
    return step[op.x] * op.factor


def scale_by_position(op: ops.ScaleByPosition, step: Step) -> Floats:
    factors = op.factors(step.capacity.context)
    return step[op.x] * factors[step.batch.positions // op.period, None]


def add(op: ops.Add, step: Step) -> Floats:
    return step[op.x] + step[op.y]


def slice_columns(op: ops.SliceColumns, step: Step) -> Floats:
    return step[op.x][:, op.start : op.start + op.out.width]


def select_rows(op: ops.SelectRows, step: Step) -> Floats:
    return step[op.x][step.batch.output_rows]


FORWARD: dict[type[Op], Forward] = {
    ops.Embed: embed,
    ops.Norm: norm,
    ops.Linear: linear,
    ops.Activation: activation,
    ops.Scale: scale,
    ops.ScaleByPosition: scale_by_position,
    ops.Add: add,
    ops.SliceColumns: slice_columns,
    ops.SelectRows: select_rows,
}
