"""The ops of a plan, and the buffers that they pass to each other.

Each op writes a new buffer and changes none, which leaves a back end free to fuse ops and to reuse memory.
`backends/reference.py` defines what each op computes.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.model.plan.kv_types import KvType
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
