"""The NumPy transformer. It defines what every op means, and other back ends are tested against it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends import paging
from octavo.model.backends.link import Link
from octavo.model.backends.sampling import Softmax
from octavo.model.plan import Plan, kv_types, ops
from octavo.model.plan.batch import PAGE_SIZE, Batch, Capacity, Chunk, pages_for
from octavo.model.plan.caches import KvCache
from octavo.model.plan.ops import Buffer, Nonlinearity, Op, Rows, unsupported_op
from octavo.model.plan.passes.fingerprint import fingerprint
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes, Floats


class ReferenceBackend:
    """Computes in float32 on dequantized weights. Keys and values are rounded as they are cached."""

    description = "numpy"
    warning = ""
    softmax = Softmax()

    def __init__(self, plan: Plan, capacity: Capacity, link: Link | None = None) -> None:
        for op in plan.ops:
            if type(op) not in FORWARD:
                raise unsupported_op("--backend numpy", op)
        self.capacity = capacity
        self._plan = plan
        self._link = link
        self._vocab_size = plan.vocab_size
        self._weights = {tensor: tensor.values() for tensor in plan.tensors()}
        self._caches = {op: _empty_cache(*op.caches, capacity.pages) for op in plan.attentions()}
        self._last_reads = plan.last_reads()

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        batch = Batch.build(chunks, self._vocab_size, self.capacity)
        step = Step(batch, self._weights, self._caches, self._link)
        with np.errstate(all="ignore"):  # a fault shows in the logits
            for op in self._plan.ops:
                step.buffers[op.out] = FORWARD[type(op)](op, step)
                for buffer in self._last_reads[op]:
                    del step.buffers[buffer]
        self._hidden = step[self._plan.hidden]
        return step[self._plan.output]

    def hidden(self) -> Floats:
        return self._hidden

    def read_page(self, page: int) -> bytes:
        return paging.read_page(self._caches.values(), page)

    def write_page(self, page: int, contents: bytes) -> None:
        paging.write_page(self._caches.values(), page, contents)

    def fingerprint(self) -> bytes:
        return fingerprint(self._plan, self._weights.values(), f"numpy {np.__version__}")

    def close(self) -> None:
        """Does nothing, since there are no threads to stop."""


def _empty_cache(cache: KvCache, pages: int) -> Bytes:
    """Allocates one layer's KV cache: [pages, slots, keys or values, KV heads, bytes]."""
    head_bytes = kv_types.head_bytes(cache.kv_type, cache.head_size)
    return np.zeros((pages, PAGE_SIZE, 2, cache.kv_heads, head_bytes), np.uint8)


@dataclass(frozen=True)
class Step:
    """What ops work on during one forward pass. Indexing it by a buffer or a weight gives the values."""

    batch: Batch
    weights: Mapping[Tensor, Floats]
    caches: Mapping[ops.Attention, Bytes]
    link: Link | None
    buffers: dict[Buffer, Floats] = field(default_factory=dict)

    def __getitem__(self, operand: Buffer | Tensor) -> Floats:
        return self.buffers[operand] if isinstance(operand, Buffer) else self.weights[operand]


def embed(op: ops.Embed, step: Step) -> Floats:
    indices: NDArray[np.int32] = getattr(step.batch, op.index)
    return step[op.table][indices]


def norm(op: ops.Norm, step: Step) -> Floats:
    x = step[op.x].reshape(-1, op.weight.columns)
    if op.centered:
        x = x - x.mean(axis=-1, keepdims=True)
    rms: Floats = np.sqrt((x * x).mean(axis=-1, keepdims=True) + op.eps)
    out: Floats = x / rms * step[op.weight]
    if op.bias is not None:
        out = out + step[op.bias]
    return out.reshape(-1, op.x.width)


def linear(op: ops.Linear, step: Step) -> Floats:
    out = step[op.x] @ step[op.weight].T
    return out if op.bias is None else out + step[op.bias]


def rotary(op: ops.Rotary, step: Step) -> Floats:
    x = step[op.x]
    heads = x.reshape(len(x), -1, op.head_size)
    cos, sin = np.split(op.rope.table(step.batch.positions), 2, axis=1)  # each [rows, 1, pairs]
    pairs = cos.shape[-1]
    a, b, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).reshape(x.shape)


def attention(op: ops.Attention, step: Step) -> Floats:
    batch = step.batch
    cache = step.caches[op]
    _store_kv(op, step[op.k], step[op.v], cache, batch)

    q = step[op.q]
    out = np.empty_like(q)
    for rows in batch.spans:
        positions = batch.positions[rows]
        length = int(positions[-1]) + 1
        page_table = batch.pages[batch.tables[rows.start] :][: pages_for(length)]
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


def _store_kv(op: ops.Attention, k: Floats, v: Floats, cache: Bytes, batch: Batch) -> None:
    new = np.hstack([k, v]).reshape(-1, 2, op.kv_heads, op.head_size)
    faulty = ~(np.abs(new[:, 1]) < kv_types.VALUE_LIMITS[op.kv_type]).all(axis=-1)
    new[:, 0][faulty] = np.nan
    new[:, 1][faulty] = 0
    page, slot = np.divmod(batch.positions, PAGE_SIZE)
    cache[batch.pages[batch.tables + page], slot] = kv_types.encode(op.kv_type, new)


def activation(op: ops.Activation, step: Step) -> Floats:
    activated = _activate(op.function, step[op.x])
    return activated if op.up is None else activated * step[op.up]


def _activate(function: Nonlinearity, x: Floats) -> Floats:
    # All but tanh and ReLU are x times a gate between 0 and 1.
    match function:
        case "tanh":
            return np.tanh(x)
        case "relu":
            return np.maximum(x, 0)
        case "gelu":
            gate = (1 + np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2)).astype(np.float32)) / 2
        case "silu":
            gate = 1 / (1 + np.exp(-x))
        case "gelu_tanh":
            gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    return cast(Floats, x * gate)


def experts(op: ops.Experts, step: Step) -> Floats:
    scores = step[op.scores]
    topk_ids = np.argsort(-scores, axis=1, kind="stable")[:, : op.used]
    probs = np.exp(scores - scores.max(axis=1, keepdims=True))
    topk_weights = np.take_along_axis(probs, topk_ids, axis=1)
    topk_weights /= (topk_weights if op.normalized else probs).sum(axis=1, keepdims=True)

    x = step[op.x]
    out = np.zeros_like(x)
    for expert in np.unique(topk_ids):
        rows, slots = np.nonzero(topk_ids == expert)
        gate = x[rows] @ step[op.gates[expert]].T
        up = x[rows] @ step[op.ups[expert]].T
        down = (_activate(op.function, gate) * up) @ step[op.downs[expert]].T
        out[rows] += topk_weights[rows, slots, None] * down
    return out


def scale(op: ops.Scale, step: Step) -> Floats:
    return step[op.x] * op.factor


def add(op: ops.Add, step: Step) -> Floats:
    return step[op.x] + step[op.y]


def select_rows(op: ops.SelectRows, step: Step) -> Floats:
    return step[op.x][step.batch.output_rows]


def communicate(op: ops.Collective, step: Step) -> Floats:
    link = step.link
    assert link is not None
    rows = len(step.batch.tokens if op.out.rows is Rows.TOKENS else step.batch.output_rows)
    if isinstance(op, ops.Receive):
        out = np.empty((rows, op.out.width), np.float32)
        link.transfer({}, {op.rank: out})
        return out
    x = np.ascontiguousarray(step[op.x])
    match op:
        case ops.Send():
            link.transfer({op.rank: x}, {})
            return np.zeros((rows, op.out.width), np.float32)
        case ops.AllReduce():
            received = {rank: np.empty_like(x) for rank in op.ranks if rank != link.rank}
            link.transfer(dict.fromkeys(received, x), received)
            return reduce(np.add, (received.get(rank, x) for rank in op.ranks))
        case ops.Gather():
            parts = [np.empty((rows, width + 1), np.float32) for width in op.widths[1:]]
            link.transfer({}, dict(zip(op.ranks[1:], parts, strict=True)))
            return np.hstack([part[:, :-1] for part in (x, *parts)])


# Each function returns its op's `out`. A model with any other op is refused.
FORWARD: dict[type[Op], Callable[[Any, Step], Floats]] = {
    ops.Embed: embed,
    ops.Norm: norm,
    ops.Linear: linear,
    ops.Rotary: rotary,
    ops.Attention: attention,
    ops.Activation: activation,
    ops.Experts: experts,
    ops.Scale: scale,
    ops.Add: add,
    ops.SelectRows: select_rows,
    ops.AllReduce: communicate,
    ops.Send: communicate,
    ops.Receive: communicate,
    ops.Gather: communicate,
}
