"""The ops that work on one row at a time: look-ups, norms, matmuls and activations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from octavo.model.plan.ops.op import Buffer, Cost, Op, Rows, WeightUse
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Floats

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
    """RMSNorm or LayerNorm, over each run of `size` columns: the row, one head or one group."""

    x: Buffer
    weight: Tensor | None  # `size` wide if the runs share it, and else as wide as `x`
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm if so, else RMSNorm
    size: int

    input_fields = ("x",)
    weight_fields = {"weight": WeightUse.UNQUANTIZED, "bias": WeightUse.UNQUANTIZED}
    caches = ()
    rows_independent = True
    cost = Cost()

    def check_sizes(self) -> None:
        assert self.x.width % self.size == 0
        assert self.weight is None or self.weight.shape in ((self.size,), (self.x.width,))
        assert self.bias is None or (self.weight and self.bias.shape == self.weight.shape)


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

    def check_sizes(self) -> None:
        assert self.weight.columns == self.x.width
        assert self.bias is None or self.bias.shape == (self.weight.rows,)


Nonlinearity: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "tanh", "relu", "relu2", "sigmoid", "identity"]


@dataclass(frozen=True)
class Activation(Op):
    """Computes function(x), times `up` if the activation is gated.

    If `x` is narrower than `up`, each of its elements gates a run of columns: one head, or the whole row.
    """

    x: Buffer
    up: Buffer | None
    function: Nonlinearity

    input_fields = ("x", "up")
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()

    def check_sizes(self) -> None:
        assert self.out.width == (self.up or self.x).width
        assert self.up is None or (self.up.rows is self.x.rows and self.up.width % self.x.width == 0)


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
class ScaleByPosition(Op):
    """Multiplies each row by 1 + beta * ln(1 + position // period), which sharpens far queries."""

    x: Buffer
    beta: float
    period: int

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = False  # the batch has a position for every token
    cost = Cost()

    def factors(self, context: int) -> Floats:
        """Returns the factor of each period that starts within a context."""
        periods = np.arange(0, context, self.period) // self.period
        return (1 + self.beta * np.log1p(periods)).astype(np.float32)

    def check_sizes(self) -> None:
        assert self.x.rows is Rows.TOKENS and self.period > 0


@dataclass(frozen=True)
class Add(Op):
    x: Buffer
    y: Buffer

    input_fields = ("x", "y")
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()

    def check_sizes(self) -> None:
        assert (self.x.rows, self.x.width) == (self.y.rows, self.y.width)


@dataclass(frozen=True)
class SliceColumns(Op):
    """Keeps as many columns as `out` has, from `start` on."""

    x: Buffer
    start: int

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()

    def check_sizes(self) -> None:
        assert 0 <= self.start < self.start + self.out.width <= self.x.width


@dataclass(frozen=True)
class SelectRows(Op):
    """Keeps the rows whose logits are wanted."""

    x: Buffer

    input_fields = ("x",)
    weight_fields = {}
    caches = ()
    rows_independent = True
    cost = Cost()

    def check_sizes(self) -> None:
        assert self.x.rows is Rows.TOKENS
