"""What every op declares, and the buffers that ops pass to each other."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Self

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
    MAPPED = auto()  # has a row for each token too, but is so large that it stays in its file as it is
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
        """Describes what it keeps from one step to the next. A cache that ops share is its writer's."""

    @property
    @abstractmethod
    def rows_independent(self) -> bool:
        """Whether a row of `out` needs only that row of each input, so that it can run on any of the rows.

        It may also go by that row's position, and read a cache that earlier ops have filled.
        """

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """Estimates its work, from which the scheduler sizes prompt chunks."""

    @property
    def shared_caches(self) -> tuple[str, ...]:
        """Names the earlier ops whose caches it reads, by their outputs. They must run in the same place."""
        return ()

    def check_sizes(self) -> None:  # noqa: B027 (most ops have no sizes that could disagree)
        """Asserts what back ends rely on. Emitted code checks no bounds."""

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
