"""What the convolution and the gated delta rule compute, and how any recurrent op finds its state."""

from collections.abc import Iterator

import numpy as np

from octavo.model.backends.reference.rowwise import activate
from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import ops
from octavo.model.plan.batch import NO_STATE
from octavo.model.plan.ops import Op
from octavo.model.weights.types import Floats


def each_run(op: Op, step: Step) -> Iterator[tuple[range, Floats]]:
    """Yields each run's rows, and the state before them. The caller updates that state in place."""
    (array,) = step.caches[op]
    states = array.view(np.float32)
    for first, count, source, target in step.batch.runs.tolist():
        states[target] = 0 if source == NO_STATE else states[source]
        yield range(first, first + count), states[target]


def softplus(x: Floats) -> Floats:
    result: Floats = np.logaddexp(x, 0)
    return result


def causal_conv(op: ops.CausalConv, step: Step) -> Floats:
    x = step[op.x]
    out = np.empty_like(x)
    for rows, state in each_run(op, step):
        inputs = np.vstack([state.reshape(op.taps - 1, -1), x[rows]])
        windows = np.lib.stride_tricks.sliding_window_view(inputs, op.taps, axis=0)  # [rows, width, taps]
        out[rows] = (windows * step[op.weight]).sum(axis=-1)
        state[:] = inputs[len(rows) :].ravel()
    if op.bias is not None:
        out += step[op.bias]
    return activate("silu", out) if op.silu else out


def gated_delta_rule(op: ops.GatedDeltaRule, step: Step) -> Floats:
    qkv = step[op.qkv]
    key_width = op.key_heads * op.key_size
    q = _unit_heads(op, qkv[:, :key_width]) * op.key_size**-0.5
    k = _unit_heads(op, qkv[:, key_width : 2 * key_width])
    v = qkv[:, 2 * key_width :].reshape(len(qkv), op.value_heads, 1, op.value_size)
    decay = np.exp(step[op.decay_rate] * softplus(step[op.alpha] + step[op.alpha_bias]))[..., None, None]
    beta = (1 / (1 + np.exp(-step[op.beta])))[..., None, None]

    out = np.empty_like(v)
    for rows, flat_state in each_run(op, step):
        state = flat_state.reshape(op.value_heads, op.key_size, op.value_size)
        for row in rows:
            state *= decay[row]
            state += k[row].swapaxes(-1, -2) * (beta[row] * (v[row] - k[row] @ state))
            out[row] = q[row] @ state
    return out.reshape(len(qkv), op.out.width)


def _unit_heads(op: ops.GatedDeltaRule, x: Floats) -> Floats:
    """Scales each key head to unit length, and gives each value head its own: [rows, heads, 1, key size]."""
    heads = x.reshape(len(x), op.key_heads, 1, op.key_size)
    unit: Floats = heads / np.sqrt((heads * heads).sum(axis=-1, keepdims=True) + op.eps)
    return unit[:, np.arange(op.value_heads) % op.key_heads]


FORWARD: dict[type[Op], Forward] = {
    ops.CausalConv: causal_conv,
    ops.GatedDeltaRule: gated_delta_rule,
}
