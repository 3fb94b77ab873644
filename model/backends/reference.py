"""The NumPy transformer. It defines what every op means, and other back ends are tested against it."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import assert_never, cast

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends import paging
from octavo.model.backends.link import Link
from octavo.model.backends.softmax import Softmax
from octavo.model.plan import Plan, kv_types, ops
from octavo.model.plan.batch import PAGE_SIZE, Batch, Capacity, Chunk, pages_for
from octavo.model.plan.ops import Buffer, Nonlinearity, Op
from octavo.model.plan.passes.fingerprint import fingerprint
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes, Floats


class ReferenceBackend:
    """Computes in float32 on decoded weights. Keys and values are rounded as they are cached."""

    description, warning, softmax = "numpy", "", Softmax()

    def __init__(self, plan: Plan, capacity: Capacity, link: Link | None = None) -> None:
        self.capacity, self._link = capacity, link
        self._plan, self._vocab_size = plan, plan.vocab_size
        self._weights = {tensor: tensor.values() for tensor in plan.tensors()}
        self._caches = {op: _empty_cache(op, capacity.pages) for op in plan.attentions()}
        self._last_reads = plan.last_reads()

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        batch = Batch.build(chunks, self._vocab_size, self.capacity)
        buffers: dict[Buffer, Floats] = {}
        with np.errstate(all="ignore"):  # a fault shows in the logits
            for op in self._plan.ops:
                buffers[op.out] = self._run(op, buffers, batch)
                for buffer in self._last_reads[op]:
                    del buffers[buffer]
        self._hidden = buffers[self._plan.hidden]
        return buffers[self._plan.output]

    def hidden(self) -> Floats:
        return self._hidden

    def read_page(self, page: int) -> bytes:
        return paging.read_page(self._caches.values(), page)

    def write_page(self, page: int, contents: bytes) -> None:
        paging.write_page(self._caches.values(), page, contents)

    def fingerprint(self) -> bytes:
        return fingerprint(self._plan, self._weights.values(), f"numpy {np.__version__}")

    def close(self) -> None:
        """There are no threads to stop."""

    def _run(self, op: Op, buffers: dict[Buffer, Floats], batch: Batch) -> Floats:
        match op:
            case ops.Embed():
                indices: NDArray[np.int32] = getattr(batch, op.index)
                return self._weights[op.table][indices]
            case ops.Norm():
                normal = normalize(buffers[op.x].reshape(-1, op.weight.columns), op.eps, op.centered)
                return self._biased(normal * self._weights[op.weight], op.bias).reshape(-1, op.x.width)
            case ops.Linear():
                return self._biased(buffers[op.x] @ self._weights[op.weight].T, op.bias)
            case ops.Rotary():
                return rotate(buffers[op.x], op.head_size, op.rope.table(batch.positions))
            case ops.Attention():
                return attend(op, buffers[op.q], buffers[op.k], buffers[op.v], self._caches[op], batch)
            case ops.Activation():
                activated = activate(op.function, buffers[op.x])
                return activated if op.up is None else activated * buffers[op.up]
            case ops.Experts():
                return self._experts(op, buffers[op.x], buffers[op.scores])
            case ops.Scale():
                return buffers[op.x] * op.factor
            case ops.Add():
                return buffers[op.x] + buffers[op.y]
            case ops.SelectRows():
                return buffers[op.x][batch.output_rows]
            case ops.AllReduce() | ops.Send() | ops.Receive() | ops.Gather():
                assert self._link is not None
                return communicate(op, buffers, batch, self._link)
        assert_never(op)

    def _experts(self, op: ops.Experts, x: Floats, scores: Floats) -> Floats:
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : op.used]
        everyone = np.exp(scores - scores.max(axis=1, keepdims=True))
        shares = np.take_along_axis(everyone, chosen, axis=1)
        shares /= (shares if op.normalized else everyone).sum(axis=1, keepdims=True)
        out = np.zeros_like(x)
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            gate, up, down = (self._weights[each[expert]].T for each in (op.gates, op.ups, op.downs))
            out[rows] += shares[rows, ranks, None] * (
                activate(op.function, x[rows] @ gate) * (x[rows] @ up) @ down
            )
        return out

    def _biased(self, x: Floats, bias: Tensor | None) -> Floats:
        return x if bias is None else x + self._weights[bias]


def _empty_cache(op: ops.Attention, pages: int) -> Bytes:
    """[pages, slots, keys or values, KV heads, bytes]"""
    return np.zeros(
        (pages, PAGE_SIZE, 2, op.kv_heads, kv_types.head_bytes(op.kv_type, op.head_size)), np.uint8
    )


def normalize(x: Floats, eps: float, centered: bool) -> Floats:
    if centered:
        x = x - x.mean(axis=-1, keepdims=True)
    spread: Floats = np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
    normal: Floats = x / spread
    return normal


def activate(function: Nonlinearity, x: Floats) -> Floats:
    # All but tanh are x times a gate between 0 and 1.
    match function:
        case "tanh":
            return np.tanh(x)
        case "gelu":
            gate = (1 + np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2)).astype(np.float32)) / 2
        case "silu":
            gate = 1 / (1 + np.exp(-x))
        case "gelu_tanh":
            gate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    return cast(Floats, x * gate)


def rotate(x: Floats, head_size: int, table: Floats) -> Floats:
    heads = x.reshape(len(x), -1, head_size)
    cos, sin = table[:, :1], table[:, 1:]  # [rows, 1, pairs]
    pairs = table.shape[-1]
    a, b, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], axis=-1).reshape(x.shape)


def attend(op: ops.Attention, q: Floats, k: Floats, v: Floats, cache: Bytes, batch: Batch) -> Floats:
    page, slot = np.divmod(batch.positions, PAGE_SIZE)
    new = np.hstack([k, v]).reshape(-1, 2, op.kv_heads, op.head_size)
    faulty = ~(np.abs(new[:, 1]) < kv_types.VALUE_LIMITS[op.kv_type]).all(axis=-1)
    new[:, 0][faulty], new[:, 1][faulty] = np.nan, 0
    cache[batch.pages[batch.tables + page], slot] = kv_types.encode(op.kv_type, new)

    out = np.empty_like(q)
    for rows in batch.spans:
        positions = batch.positions[rows]
        length = int(positions[-1]) + 1
        table = batch.pages[batch.tables[rows.start] :][: pages_for(length)]
        history = kv_types.decode(op.kv_type, np.concatenate(cache[table])[:length], op.head_size)
        keys, values = history.transpose(1, 2, 0, 3)[:, :, None]  # [KV heads, 1, length, head size]
        # [KV heads, the query heads that share one, rows, head size]
        queries = q[rows].reshape(len(rows), op.kv_heads, -1, op.head_size).transpose(1, 2, 0, 3)

        scores = queries @ keys.swapaxes(-1, -2) * op.scale
        if op.cap:
            scores = op.cap * np.tanh(scores / op.cap)
        distances = positions[:, None] - np.arange(length)
        scores[..., ((distances < 0) & op.causal) | (distances >= (op.window or length))] = -np.inf
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = shares @ values / shares.sum(axis=-1, keepdims=True)
        out[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1)
    return out


def communicate(op: ops.Collective, buffers: dict[Buffer, Floats], batch: Batch, link: Link) -> Floats:
    rows = len(batch.tokens if op.out.rows is ops.Rows.TOKENS else batch.output_rows)
    if isinstance(op, ops.Receive):
        link.transfer({}, {op.rank: (out := np.empty((rows, op.out.width), np.float32))})
        return out
    x = np.ascontiguousarray(buffers[op.x])
    match op:
        case ops.Send():
            link.transfer({op.rank: x}, {})
            return np.zeros((rows, op.out.width), np.float32)
        case ops.AllReduce():
            theirs = {rank: np.empty_like(x) for rank in op.ranks if rank != link.rank}
            link.transfer(dict.fromkeys(theirs, x), theirs)
            return reduce(np.add, (theirs.get(rank, x) for rank in op.ranks))
        case ops.Gather():
            parts = [np.empty((rows, width + 1), np.float32) for width in op.widths[1:]]
            link.transfer({}, dict(zip(op.ranks[1:], parts, strict=True)))
            return np.hstack([part[:, :-1] for part in (x, *parts)])
