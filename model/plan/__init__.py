"""A model as a list of coarse ops: all that passes between an architecture and a back end.

Each op writes a new buffer and changes none, which leaves a back end free to fuse ops and to reuse memory.
`backends/reference.py` defines what each op computes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.model.plan.kv_types import KvType, head_bytes
from octavo.model.weights.tensor import Tensor


class Rows(Enum):
    """What a buffer has one row for."""

    TOKENS = auto()  # every token of the batch
    OUTPUTS = auto()  # only those whose logits are wanted
    ROUTES = auto()  # every token, for each expert that it goes to; only within a back end's `Experts`


@dataclass(frozen=True, eq=False)
class Buffer:
    """float32 [rows, width]"""

    name: str
    rows: Rows
    width: int


Index: TypeAlias = Literal["tokens", "positions", "segments"]  # an array of the batch


@dataclass(frozen=True)
class Embed:
    out: Buffer
    table: Tensor
    index: Index


@dataclass(frozen=True)
class Norm:
    """Over each run of `x` that is as wide as the weight: the whole row, or one head."""

    out: Buffer
    x: Buffer
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm if so, else RMSNorm


@dataclass(frozen=True)
class Linear:
    out: Buffer
    x: Buffer
    weight: Tensor
    bias: Tensor | None
    sensitive: bool  # loses too much if its weights and inputs are rounded to integers


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i of a head, its elements i and i + len(frequencies), turns by position * frequencies[i]."""

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0  # the pair is also scaled by this

    def table(self, positions: NDArray[np.integer]) -> NDArray[np.float32]:
        """[positions, 2, pairs]: cosines, then sines."""
        angles = positions[:, None] * self.frequencies
        return np.stack(
            [self.magnitude * turn(angles) for turn in (np.cos, np.sin)], axis=1, dtype=np.float32
        )


@dataclass(frozen=True)
class Rotary:
    out: Buffer
    x: Buffer
    head_size: int
    rope: Rope


@dataclass(frozen=True)
class Attention:
    """Stores k and v in this op's own KV pages, then attends over each row's sequence."""

    out: Buffer
    q: Buffer
    k: Buffer
    v: Buffer
    head_size: int
    scale: float
    window: int | None = None  # a query sees this many keys at most, its own among them
    cap: float | None = None  # a score becomes cap * tanh(score / cap)
    causal: bool = True  # if not, a query also sees the later keys of its chunk
    kv_type: KvType = "f16"

    @property
    def heads(self) -> int:
        return self.q.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size


Nonlinearity: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "tanh"]


@dataclass(frozen=True)
class Activation:
    """function(x), times `up` if the activation is gated."""

    out: Buffer
    x: Buffer
    up: Buffer | None
    function: Nonlinearity


@dataclass(frozen=True)
class Experts:
    """Each row goes through the `used` gated feed-forward networks that it scores highest.

    Their outputs are weighted by the softmax of the scores: of those used if `normalized`, else of all.
    """

    out: Buffer
    x: Buffer
    scores: Buffer
    gates: tuple[Tensor, ...]  # one for each expert, all of one type and shape; so too `ups` and `downs`
    ups: tuple[Tensor, ...]
    downs: tuple[Tensor, ...]
    function: Nonlinearity
    used: int
    normalized: bool


@dataclass(frozen=True)
class Scale:
    out: Buffer
    x: Buffer
    factor: float


@dataclass(frozen=True)
class Add:
    out: Buffer
    x: Buffer
    y: Buffer


@dataclass(frozen=True)
class SelectRows:
    """Keeps the rows whose logits are wanted."""

    out: Buffer
    x: Buffer


@dataclass(frozen=True)
class AllReduce:
    """The sum of every rank's `x`, added in the order of `ranks`, so that it does not vary with the batch."""

    out: Buffer
    x: Buffer
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Send:
    out: Buffer  # zeros, which nothing reads
    x: Buffer
    rank: int


@dataclass(frozen=True)
class Receive:
    out: Buffer
    rank: int


@dataclass(frozen=True)
class Gather:
    """This rank's `x` and what the other `ranks` send, side by side, each without its last column."""

    out: Buffer
    x: Buffer
    ranks: tuple[int, ...]  # this one first
    widths: tuple[int, ...]  # of what is kept


Collective: TypeAlias = AllReduce | Send | Receive | Gather  # only in a shard's plan
Op: TypeAlias = (
    Embed | Norm | Linear | Rotary | Attention | Activation | Experts | Scale | Add | SelectRows | Collective
)


def inputs_of(op: Op) -> list[Buffer]:
    return list(dict.fromkeys(v for v in vars(op).values() if isinstance(v, Buffer) and v is not op.out))


@dataclass(frozen=True)
class Plan:
    ops: tuple[Op, ...]
    context_length: int
    hidden: Buffer  # what a text's embedding is pooled from

    @property
    def output(self) -> Buffer:
        """Logits: of the next token, or of a classifier's labels. With no head, it ends at `hidden`."""
        return self.ops[-1].out

    @property
    def causal(self) -> bool:
        return all(op.causal for op in self.attentions())

    @property
    def generates(self) -> bool:
        return self.causal and self.output is not self.hidden

    @property
    def vocab_size(self) -> int:
        """A shard that embeds no tokens takes any."""
        tables = (op.table for op in self.ops if isinstance(op, Embed) and op.index == "tokens")
        return min((table.rows for table in tables), default=2**31)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(2 * op.kv_heads * head_bytes(op.kv_type, op.head_size) for op in self.attentions())

    def attentions(self) -> list[Attention]:
        return [op for op in self.ops if isinstance(op, Attention)]

    def with_kv_type(self, kind: KvType) -> "Plan":
        ops = tuple(replace(op, kv_type=kind) if isinstance(op, Attention) else op for op in self.ops)
        return replace(self, ops=ops)

    def last_reads(self) -> dict[Op, list[Buffer]]:
        """For each op, the inputs that neither a later op nor the caller needs."""
        last = {buffer: op for op in self.ops for buffer in inputs_of(op)}
        return {op: [b for b in inputs_of(op) if last[b] is op and b is not self.hidden] for op in self.ops}

    def with_tensors(self, changes: Mapping[Tensor, Tensor]) -> "Plan":
        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return changes.get(value, value) if isinstance(value, Tensor) else value

        ops = (replace(op, **{name: changed(value) for name, value in vars(op).items()}) for op in self.ops)
        return replace(self, ops=tuple(ops))

    def tensors(self) -> Iterator[Tensor]:
        """Each weight, once."""
        fields = (value for op in self.ops for value in vars(op).values())
        values = (value for field in fields for value in (field if isinstance(field, tuple) else [field]))
        return iter(dict.fromkeys(value for value in values if isinstance(value, Tensor)))


class PlanBuilder:
    """Each method appends an op and returns its output. Back ends rely on the sizes asserted here."""

    def __init__(self) -> None:
        self._ops: list[Op] = []

    def embed(self, table: Tensor, index: Index = "tokens") -> Buffer:
        return self._append(Embed(self._buffer(table.name, Rows.TOKENS, table.columns), table, index))

    def norm(self, x: Buffer, weight: Tensor, bias: Tensor | None, eps: float, *, centered: bool) -> Buffer:
        assert (
            weight.rows == 1
            and x.width % weight.columns == 0
            and (bias is None or bias.shape == weight.shape)
        )
        return self._append(Norm(self._like(x, weight.name), x, weight, bias, eps, centered))

    def linear(
        self, x: Buffer, weight: Tensor, bias: Tensor | None = None, *, sensitive: bool = False
    ) -> Buffer:
        assert weight.columns == x.width and (bias is None or bias.shape == (weight.rows,))
        return self._append(
            Linear(self._buffer(weight.name, x.rows, weight.rows), x, weight, bias, sensitive)
        )

    def rotary(self, x: Buffer, head_size: int, rope: Rope) -> Buffer:
        assert x.rows is Rows.TOKENS and x.width % head_size == 0 and 2 * len(rope.frequencies) <= head_size
        return self._append(Rotary(self._like(x, "rotary"), x, head_size, rope))

    def attention(
        self, q: Buffer, k: Buffer, v: Buffer, head_size: int, scale: float, **options: Any
    ) -> Buffer:
        assert q.rows is k.rows is v.rows is Rows.TOKENS
        assert k.width == v.width and k.width % head_size == 0 and q.width % k.width == 0
        return self._append(Attention(self._like(q, "attention"), q, k, v, head_size, scale, **options))

    def activation(self, function: Nonlinearity, x: Buffer, up: Buffer | None = None) -> Buffer:
        assert up is None or (up.rows, up.width) == (x.rows, x.width)
        return self._append(Activation(self._like(x, function), x, up, function))

    def experts(
        self,
        x: Buffer,
        scores: Buffer,
        weights: list[tuple[Tensor, ...]],
        function: Nonlinearity,
        used: int,
        *,
        normalized: bool,
    ) -> Buffer:
        """`weights` has the gates, the ups and the downs."""
        gates, ups, downs = weights
        assert x.rows is scores.rows is Rows.TOKENS and 0 < used <= scores.width
        assert all(
            len(each) == scores.width and len({(t.type, t.shape) for t in each}) == 1 for each in weights
        )
        assert gates[0].shape == ups[0].shape == downs[0].shape[::-1] and gates[0].columns == x.width
        return self._append(
            Experts(self._like(x, "experts"), x, scores, gates, ups, downs, function, used, normalized)
        )

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return x if factor == 1 else self._append(Scale(self._like(x, "scale"), x, factor))

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        assert (x.rows, x.width) == (y.rows, y.width)
        return self._append(Add(self._like(x, "add"), x, y))

    def select_rows(self, x: Buffer) -> Buffer:
        assert x.rows is Rows.TOKENS
        return self._append(SelectRows(self._buffer("select_rows", Rows.OUTPUTS, x.width), x))

    def finish(self, context_length: int, hidden: Buffer | None = None) -> Plan:
        """The last op's output is the plan's."""
        hidden = hidden or self._ops[-1].out
        assert self._ops[-1].out.rows is hidden.rows is Rows.OUTPUTS
        needed = {"tokens": 1, "positions": context_length, "segments": 2}
        assert all(op.table.rows >= needed[op.index] for op in self._ops if isinstance(op, Embed))
        return Plan(tuple(self._ops), context_length, hidden)

    def _buffer(self, name: str, rows: Rows, width: int) -> Buffer:
        return Buffer(f"{len(self._ops)}:{name}", rows, width)

    def _like(self, x: Buffer, name: str) -> Buffer:
        return self._buffer(name, x.rows, x.width)

    def _append(self, op: Op) -> Buffer:
        self._ops.append(op)
        return op.out
