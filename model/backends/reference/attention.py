"""What attention and RoPE compute."""

import numpy as np

from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import kv_types, ops
from octavo.model.plan.batch import PAGE_SIZE, pages_for
from octavo.model.plan.ops import Op
from octavo.model.weights.types import Bytes, Floats


def rotary(op: ops.Rotary, step: Step) -> Floats:
    x = step[op.x]
    heads = x.reshape(len(x), -1, op.head_size)
    cos, sin = np.split(op.rope.table(step.batch.positions), 2, axis=1)  # each [rows, 1, pairs]
    pairs = cos.shape[-1]
    a, b, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).reshape(x.shape)


def attention(op: ops.Attention, step: Step) -> Floats:
    batch = step.batch
    (array,) = step.caches[op]
    cache = array.reshape(len(array), PAGE_SIZE, 2, op.kv_heads, -1)  # [page, slot, K or V, KV head, bytes]
    table_starts = batch.table_starts(step.capacity.kind_of(*op.caches))
    page, slot = np.divmod(batch.positions, PAGE_SIZE)
    cache[batch.pages[table_starts + page], slot] = _encoded(op, step[op.k], step[op.v])

    q = step[op.q]
    out = np.empty_like(q)
    for rows in batch.spans:
        positions = batch.positions[rows]
        length = int(positions[-1]) + 1
        page_table = batch.pages[table_starts[rows.start] :][: pages_for(length)]
        history = kv_types.decode(op.kv_type, np.concatenate(cache[page_table])[:length], op.head_size)
        keys, values = history.transpose(1, 2, 0, 3)[:, :, None]  # [KV heads, 1, length, head size]
        # [KV heads, the query heads that share one, rows, head size]
        queries = q[rows].reshape(len(rows), op.kv_heads, -1, op.head_size).transpose(1, 2, 0, 3)

        scores = queries @ keys.swapaxes(-1, -2) * op.scale
        if op.cap:
            scores = op.cap * np.tanh(scores / op.cap)
        distances = positions[:, None] - np.arange(length)
        masked = ((distances < 0) & op.causal) | (distances >= (op.window or length))
        scores[..., masked] = -np.inf
        # The softmax, whose division is left until the values have been summed.
        probs = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended = probs @ values / probs.sum(axis=-1, keepdims=True)
        out[rows] = attended.transpose(2, 0, 1, 3).reshape(len(rows), -1)
    return out


def _encoded(op: ops.Attention, k: Floats, v: Floats) -> Bytes:
    new = np.hstack([k, v]).reshape(-1, 2, op.kv_heads, op.head_size)
    faulty = ~(np.abs(new[:, 1]) < kv_types.VALUE_LIMITS[op.kv_type]).all(axis=-1)
    new[:, 0][faulty] = np.nan
    new[:, 1][faulty] = 0
    return kv_types.encode(op.kv_type, new)


FORWARD: dict[type[Op], Forward] = {
    ops.Rotary: rotary,
    ops.Attention: attention,
}
