"""What attention and RoPE compute."""

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import int8_attention, kv_types, ops
from octavo.model.plan.batch import PAGE_SIZE, first_window_page, pages_for
from octavo.model.plan.ops import Buffer, Op, Rows
from octavo.model.weights.types import Bytes, Floats

_ROWS_AT_ONCE = 1024  # the scores of all of a large image's patches would not fit in memory


def rotary(op: ops.Rotary, step: Step) -> Floats:
    x = step[op.x]
    heads = x.reshape(len(x), op.x.width // op.head_size, op.head_size)
    positions = (step.batch.rope_positions() if op.rope.axes else step.batch.positions)[_rows_of(op.x, step)]
    cos, sin = np.split(op.rope.table(positions), 2, axis=1)  # each [rows, 1, pairs]
    pairs = cos.shape[-1]
    a, b, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).reshape(x.shape)


def attention(op: ops.Attention, step: Step) -> Floats:
    batch = step.batch
    cache, table_starts = _pages(op, step)
    page, slot = np.divmod(batch.positions, PAGE_SIZE)
    cache[batch.pages[table_starts + page], slot] = _encoded(op, step[op.k], step[op.v])
    return _attend(op, step, step[op.q], _rows_of(op.q, step))


def shared_attention(op: ops.SharedAttention, step: Step) -> Floats:
    (source,) = (each for each in step.caches if each.out.name == op.source)
    assert isinstance(source, ops.Attention)
    return _attend(source, step, step[op.q], _rows_of(op.q, step))


def _rows_of(buffer: Buffer, step: Step) -> NDArray[np.integer]:
    """Lists the rows of the batch that a buffer has."""
    return step.batch.output_rows if buffer.rows is Rows.OUTPUTS else np.arange(len(step.batch.tokens))


def _pages(op: ops.Attention, step: Step) -> tuple[Bytes, NDArray[np.int32]]:
    """Gives an op's cache as [page, slot, K or V, KV head, bytes], and where each row's page table starts."""
    (array,) = step.caches[op]
    cache = array.reshape(len(array), PAGE_SIZE, 2, op.kv_heads, -1)
    return cache, step.batch.table_starts(step.capacity.kind_of(*op.caches))


def _attend(op: ops.Attention, step: Step, q: Floats, rows: NDArray[np.integer]) -> Floats:
    """Attends over an op's pages. `q` has the queries of these rows of the batch."""
    batch = step.batch
    cache, table_starts = _pages(op, step)
    out = np.empty_like(q)
    last_keys = batch.last_keys() if op.whole_images else batch.positions
    pieces = [
        span[at : at + _ROWS_AT_ONCE] for span in batch.spans for at in range(0, len(span), _ROWS_AT_ONCE)
    ]
    for span in pieces:
        own = (span.start <= rows) & (rows < span.stop)
        if not own.any():
            continue
        positions = batch.positions[rows[own]]
        end = int(batch.ends[span.start])
        first_page = first_window_page(int(positions[0]), op.window or end)
        key_positions = np.arange(first_page * PAGE_SIZE, end)
        page_table = batch.pages[table_starts[span.start] :][first_page : pages_for(end)]
        stored = np.concatenate(cache[page_table])[: len(key_positions)]
        history = stored.transpose(1, 2, 0, 3)[:, :, None]  # [K or V, KV heads, 1, keys, bytes]
        # [KV heads, the query heads that share one, rows, head size]
        queries = q[own].reshape(len(positions), op.kv_heads, -1, op.head_size).transpose(1, 2, 0, 3)

        if op.kv_type == "int8":
            scores = int8_attention.scores(queries, history[0]) * op.scale
        else:
            keys, values = kv_types.decode(op.kv_type, stored, op.head_size).transpose(1, 2, 0, 3)[:, :, None]
            scores = queries @ keys.swapaxes(-1, -2) * op.scale
        offsets = key_positions - positions[:, None]  # [rows, keys]
        if op.position_bias is not None:
            reach = op.position_bias.columns // 2
            scores += step[op.position_bias][:, offsets.clip(-reach, reach) + reach].reshape(scores.shape)
        if op.cap:
            scores = op.cap * np.tanh(scores / op.cap)
        if op.causal:
            masked = (key_positions > last_keys[rows[own], None]) | (-offsets >= (op.window or end))
        else:
            masked = np.abs(offsets) >= (op.window or end)
        scores[..., masked] = -np.inf
        # The softmax, whose division is left until the values have been summed.
        sinks = np.float32(-np.inf) if op.sinks is None else step[op.sinks].reshape(op.kv_heads, -1, 1, 1)
        highest = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
        probs = np.exp(scores - highest)
        if op.kv_type == "int8":
            weighted = int8_attention.weighted_values(probs, history[1], first_page * PAGE_SIZE)
        else:
            weighted = probs @ values
        attended = weighted / (probs.sum(axis=-1, keepdims=True) + np.exp(sinks - highest))
        out[own] = attended.transpose(2, 0, 1, 3).reshape(len(positions), -1)
    return out


def _encoded(op: ops.Attention, k: Floats, v: Floats) -> Bytes:
    new = np.hstack([k, v]).reshape(-1, 2, op.kv_heads, op.head_size)
    faulty = ~(np.abs(new[:, 1]) < kv_types.VALUE_LIMITS[op.kv_type]).all(axis=-1)
    new[:, 0][faulty] = np.nan
    new[:, 1][faulty] = 0
    if op.kv_type == "int8":
        return int8_attention.encode(new[:, 0], new[:, 1])
    return kv_types.encode(op.kv_type, new)


FORWARD: dict[type[Op], Forward] = {
    ops.Rotary: rotary,
    ops.Attention: attention,
    ops.SharedAttention: shared_attention,
}
