"""The ops of a plan, and the buffers that they pass to each other.

Each op writes a new buffer and changes none, which leaves a back end free to fuse ops and to reuse memory.
`backends/reference.py` defines what each op computes.

A new op is a subclass of `Op` here, a method of `PlanBuilder`, and a function in the reference back end. Any
other back end, and tensor parallelism, refuse a model that has the op until they are taught it too.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.model.errors import ModelError
from octavo.model.plan.caches import Cache, KvCache
from octavo.model.plan.kv_types import KvType
from octavo.model.weights.tensor import Tensor


class Rows(Enum):
    """What a buffer has one row for."""

    TOKENS = auto()  # every token of the batch
    OUTPUTS = auto()  # only those whose logits are wanted
    ROUTES = auto()  # every token, for each expert that it goes to; only within a back end's `Experts`


@dataclass(frozen=True, eq=False)
class Buffer:
    """The activations that one op writes: float32 [rows, width]."""

    name: str
    rows: Rows
    width: int


class WeightUse(Enum):
    """What an op does with a weight, which decides how far the weight may be quantized."""

    MATMUL = auto()
    SENSITIVE_MATMUL = auto()  # loses too much if its weights and inputs are rounded to integers
    TOKEN_EMBEDDING = auto()  # has a row for each token of the vocabulary
    UNQUANTIZED = auto()  # small enough to leave as it is: norms, biases and position embeddings


class Cost(NamedTuple):
    """An op's multiply-adds for one token. Only matmuls and attention are large enough to count."""

    per_token: int = 0
    per_key: int = 0  # in addition, for each earlier token of the sequence


@dataclass(frozen=True)
class Op(ABC):
    """One operation of a plan. Passes, sizing and pipeline stages go by the five declarations below.

    Tensor parallelism, like a back end, also needs a rule for each kind of op, and refuses any other.

    No declaration has a default, so an op that leaves one out cannot be created. Nor can an op that holds a
    buffer or a weight in a field that it has not declared.
    """

    out: Buffer

    @property
    @abstractmethod
    def input_fields(self) -> tuple[str, ...]:
        """Names the fields that hold the buffers it reads. Each is a buffer, a tuple of them or None."""

    @property
    @abstractmethod
    def weight_fields(self) -> Mapping[str, WeightUse]:
        """Names the fields that hold its weights. Each is a tensor, a tuple of them or None."""

    @property
    @abstractmethod
    def caches(self) -> tuple[Cache, ...]:
        """Describes what it keeps from one step to the next."""

    @property
    @abstractmethod
    def rows_independent(self) -> bool:
        """Whether a row of `out` needs only that row of each input, so that it can run on any of the rows."""

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """Estimates its work, from which the scheduler sizes prompt chunks."""

    def __post_init__(self) -> None:
        for name, value in self.attributes.items():
            if any(isinstance(each, Buffer | Tensor) for each in _members(value)):
                raise TypeError(f"{type(self).__name__}.{name} is in neither input_fields nor weight_fields")

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        """The buffers that it reads, each once."""
        return self._held_in(*self.input_fields)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The weights that it reads, each once."""
        return self._held_in(*self.weight_fields)

    @property
    def attributes(self) -> dict[str, Any]:
        """Its other fields by name: constants, such as an epsilon or a head size."""
        operands = {"out", *self.input_fields, *self.weight_fields}
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name not in operands}

    def weights_for(self, use: WeightUse) -> tuple[Tensor, ...]:
        return self._held_in(*(name for name, declared in self.weight_fields.items() if declared is use))

    def with_buffers(self, changes: Mapping[Buffer, Buffer]) -> Self:
        """Returns a copy in which the output and the inputs are replaced, where `changes` has them."""
        return self._substituted(changes, "out", *self.input_fields)

    def with_weights(self, changes: Mapping[Tensor, Tensor]) -> Self:
        """Returns a copy in which the weights are replaced, where `changes` has them."""
        return self._substituted(changes, *self.weight_fields)

    def with_kv_type(self, kv_type: KvType) -> Self:
        """Returns a copy that caches keys and values as this type. An op with a KvCache needs the field."""
        if not any(isinstance(cache, KvCache) for cache in self.caches):
            return self
        return replace(self, kv_type=kv_type)  # type: ignore[call-arg]

    def _held_in(self, *names: str) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(each for name in names for each in _members(getattr(self, name))))

    def _substituted(self, changes: Mapping[Any, Any], *names: str) -> Self:
        def changed(value: Any) -> Any:
            return tuple(map(changed, value)) if isinstance(value, tuple) else changes.get(value, value)

        return replace(self, **{name: changed(getattr(self, name)) for name in names})


def _members(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return value if isinstance(value, tuple) else (value,)


def unsupported_op(who: str, op: Op) -> ModelError:
    """Makes the error with which a back end or a sharding refuses a model. `who` is its flag."""
    return ModelError(who, f"unsupported op {type(op).__name__}, which this model needs")


Index: TypeAlias = Literal["tokens", "positions", "segments"]  # an array of the batch


@dataclass(frozen=True)
class Embed(Op):
    """Looks up a row of `table` for each token of the batch."""

    table: Tensor
    index: Index

    input_fields = ()
    caches = ()
    rows_independent = False  # the batch has an index for every token
    cost = Cost()

    @property
    def weight_fields(self) -> Mapping[str, WeightUse]:
        return {"table": WeightUse.TOKEN_EMBEDDING if self.index == "tokens" else WeightUse.UNQUANTIZED}


@dataclass(frozen=True)
class Norm(Op):
    """RMSNorm or LayerNorm, over each run of `x` that is as wide as the weight: the row, or one head."""

    x: Buffer
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm if so, else RMSNorm

    input_fields = ("x",)
    weight_fields = {"weight": WeightUse.UNQUANTIZED, "bias": WeightUse.UNQUANTIZED}
    caches = ()
    rows_independent = True
    cost = Cost()


@dataclass(frozen=True)
class Linear(Op):
    """Computes x @ weight.T + bias."""

    x: Buffer
    weight: Tensor
    bias: Tensor | None
    sensitive: bool  # loses too much if its weights and inputs are rounded to integers

    input_fields = ("x",)
    caches = ()
    rows_independent = True

    @property
    def weight_fields(self) -> Mapping[str, WeightUse]:
        use = WeightUse.SENSITIVE_MATMUL if self.sensitive else WeightUse.MATMUL
        return {"weight": use, "bias": WeightUse.UNQUANTIZED}

    @property
    def cost(self) -> Cost:
        return Cost(per_token=self.weight.rows * self.weight.columns)


@dataclass(frozen=True, eq=False)
class Rope:
    """The angles of a rotary position embedding (RoPE).

    Pair i of a head, its elements i and i + len(frequencies), is rotated by position * frequencies[i].
    """

    frequencies: NDArray[np.float64]
    magnitude: float = 1.0  # the pair is also scaled by this

    def table(self, positions: NDArray[np.integer]) -> NDArray[np.float32]:
        """Returns the cosines and then the sines: [positions, 2, pairs]."""
        angles = positions[:, None] * self.frequencies
        cos = self.magnitude * np.cos(angles)
        sin = self.magnitude * np.sin(angles)
        return np.stack([cos, sin], axis=1, dtype=np.float32)


@dataclass(frozen=True)
class Rotary(Op):
    """Applies RoPE to each head of `x`."""

    x: Buffer
    head_size: int
    rope: Rope

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = False  # the batch has a position for every token
    cost = Cost()


@dataclass(frozen=True)
class Attention(Op):
    """Stores k and v in this op's own KV pages, then attends over each row's sequence."""

    q: Buffer
    k: Buffer
    v: Buffer
    head_size: int
    scale: float
    window: int | None = None  # a sliding window: a query sees this many keys at most, its own among them
    cap: float | None = None  # soft-capping: a score becomes cap * tanh(score / cap)
    causal: bool = True  # if not, a query also sees the later keys of its chunk
    kv_type: KvType = "f16"

    input_fields = ("q", "k", "v")
    weight_fields = {}
    rows_independent = False

    @property
    def caches(self) -> tuple[KvCache]:
        return (KvCache(self.kv_heads, self.head_size, self.kv_type),)

    @property
    def cost(self) -> Cost:
        return Cost(per_key=2 * self.q.width)  # each head scores the key, and then adds the value

    @property
    def heads(self) -> int:
        return self.q.width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size


Nonlinearity: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "tanh", "relu"]


@dataclass(frozen=True)
class Activation(Op):
    """Computes function(x), times `up` if the activation is gated."""

    x: Buffer
    up: Buffer | None
    function: Nonlinearity

    input_fields = ("x", "up")
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()


@dataclass(frozen=True)
class Experts(Op):
    """A mixture of experts (MoE): each row goes through the `used` gated MLPs that it scores highest.

    Their outputs are weighted by the softmax of the scores: of those used if `normalized`, else of all.
    """

    x: Buffer
    scores: Buffer  # the router's logits
    gates: tuple[Tensor, ...]  # one for each expert, all of one type and shape; so too `ups` and `downs`
    ups: tuple[Tensor, ...]
    downs: tuple[Tensor, ...]
    function: Nonlinearity
    used: int
    normalized: bool

    input_fields = ("x", "scores")
    weight_fields = {"gates": WeightUse.MATMUL, "ups": WeightUse.MATMUL, "downs": WeightUse.MATMUL}
    caches = ()
    rows_independent = False  # back ends sort all of the batch's tokens by expert

    @property
    def cost(self) -> Cost:
        return Cost(per_token=3 * self.used * self.x.width * self.gates[0].rows)


@dataclass(frozen=True)
class Scale(Op):
    x: Buffer
    factor: float

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()


@dataclass(frozen=True)
class Add(Op):
    x: Buffer
    y: Buffer

    input_fields = ("x", "y")
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()


@dataclass(frozen=True)
class SelectRows(Op):
    """Keeps the rows whose logits are wanted."""

    x: Buffer

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()


@dataclass(frozen=True)
class _Communication(Op):
    """What the ops that pass rows between ranks declare alike."""

    weight_fields = {}
    caches = ()
    rows_independent = False  # the other ranks expect the same rows
    cost = Cost()


@dataclass(frozen=True)
class AllReduce(_Communication):
    """Sums every rank's `x`. It adds in the order of `ranks`, so the sum does not vary with the batch."""

    x: Buffer
    ranks: tuple[int, ...]

    input_fields = ("x",)


@dataclass(frozen=True)
class Send(_Communication):
    """Sends `x` to another rank. Its `out` is zeros, which nothing reads."""

    x: Buffer
    rank: int

    input_fields = ("x",)


@dataclass(frozen=True)
class Receive(_Communication):
    rank: int

    input_fields = ()


@dataclass(frozen=True)
class Gather(_Communication):
    """Joins this rank's `x` and what the other `ranks` send, side by side, each without its last column."""

    x: Buffer
    ranks: tuple[int, ...]  # this one first
    widths: tuple[int, ...]  # of what is kept

    input_fields = ("x",)


Collective: TypeAlias = AllReduce | Send | Receive | Gather  # only in a shard's plan
