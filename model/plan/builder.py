"""Builds a plan op by op, and checks the sizes that back ends rely on."""

from typing import Any

from octavo.model.plan import Plan
from octavo.model.plan.ops import (
    Activation,
    Add,
    Attention,
    Buffer,
    Embed,
    Experts,
    Index,
    Linear,
    Nonlinearity,
    Norm,
    Op,
    Rope,
    Rotary,
    Rows,
    Scale,
    ScaleByPosition,
    SelectRows,
    SliceColumns,
)
from octavo.model.plan.ops.experts import ClampedSwiGlu, Router
from octavo.model.weights.tensor import Tensor


class PlanBuilder:
    """Each method appends an op and returns its output. `append` takes any other op."""

    def __init__(self) -> None:
        self._ops: list[Op] = []

    def embed(self, table: Tensor, index: Index = "tokens") -> Buffer:
        return self.append(Embed(self.buffer(table.name, Rows.TOKENS, table.columns), table, index))

    def norm(
        self,
        x: Buffer,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        *,
        centered: bool = False,
        size: int | None = None,
    ) -> Buffer:
        """Normalizes each run of `size` columns. By default a run is as wide as the weight, or the row."""
        size = size or (weight.columns if weight else x.width)
        out = self.like(x, weight.name if weight else "norm")
        return self.append(Norm(out, x, weight, bias, eps, centered, size))

    def linear(
        self, x: Buffer, weight: Tensor, bias: Tensor | None = None, *, sensitive: bool = False
    ) -> Buffer:
        out = self.buffer(weight.name, x.rows, weight.rows)
        return self.append(Linear(out, x, weight, bias, sensitive))

    def rotary(self, x: Buffer, head_size: int, rope: Rope) -> Buffer:
        return self.append(Rotary(self.like(x, "rotary"), x, head_size, rope))

    def attention(
        self, q: Buffer, k: Buffer, v: Buffer, head_size: int, scale: float, **options: Any
    ) -> Buffer:
        return self.append(Attention(self.like(q, "attention"), q, k, v, head_size, scale, **options))

    def activation(self, function: Nonlinearity, x: Buffer, up: Buffer | None = None) -> Buffer:
        return self.append(Activation(self.like(up or x, function), x, up, function))

    def multiply(self, x: Buffer, y: Buffer) -> Buffer:
        """Multiplies two buffers. `x` may have only one column for each head of `y`, or one in all."""
        return self.activation("identity", x, y)

    def experts(
        self,
        x: Buffer,
        scores: Buffer,
        weights: list[tuple[Tensor, ...]],
        function: Nonlinearity | ClampedSwiGlu,
        router: Router,
        **options: Any,
    ) -> Buffer:
        """Appends a mixture of experts. `weights` has the gates, the ups and the downs."""
        gates, ups, downs = weights
        out = self.like(x, "experts")
        return self.append(Experts(out, x, scores, gates, ups, downs, function, router, **options))

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return x if factor == 1 else self.append(Scale(self.like(x, "scale"), x, factor))

    def scale_by_position(self, x: Buffer, beta: float, period: int) -> Buffer:
        return self.append(ScaleByPosition(self.like(x, "scale_by_position"), x, beta, period))

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        return self.append(Add(self.like(x, "add"), x, y))

    def slice_columns(self, x: Buffer, start: int, width: int) -> Buffer:
        return self.append(SliceColumns(self.buffer("slice_columns", x.rows, width), x, start))

    def select_rows(self, x: Buffer) -> Buffer:
        return self.append(SelectRows(self.buffer("select_rows", Rows.OUTPUTS, x.width), x))

    def finish(self, context_length: int, hidden: Buffer | None = None) -> Plan:
        """Returns the plan. Its output is the last op's, and so are its hidden states by default."""
        hidden = hidden or self._ops[-1].out
        assert self._ops[-1].out.rows is hidden.rows is Rows.OUTPUTS
        rows_needed = {"tokens": 1, "positions": context_length, "segments": 2}
        assert all(op.table.rows >= rows_needed[op.index] for op in self._ops if isinstance(op, Embed))
        return Plan(tuple(self._ops), context_length, hidden)

    def buffer(self, name: str, rows: Rows, width: int) -> Buffer:
        """Makes the output of the op that is appended next."""
        return Buffer(f"{len(self._ops)}:{name}", rows, width)

    def like(self, x: Buffer, name: str) -> Buffer:
        return self.buffer(name, x.rows, x.width)

    def append(self, op: Op) -> Buffer:
        op.check_sizes()
        self._ops.append(op)
        return op.out
