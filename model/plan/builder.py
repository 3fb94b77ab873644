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
    SelectRows,
)
from octavo.model.weights.tensor import Tensor


class PlanBuilder:
    """Each method appends an op and returns its output. Back ends rely on the sizes asserted here."""

    def __init__(self) -> None:
        self._ops: list[Op] = []

    def embed(self, table: Tensor, index: Index = "tokens") -> Buffer:
        return self._append(Embed(self._buffer(table.name, Rows.TOKENS, table.columns), table, index))

    def norm(self, x: Buffer, weight: Tensor, bias: Tensor | None, eps: float, *, centered: bool) -> Buffer:
        assert weight.rows == 1 and x.width % weight.columns == 0
        assert bias is None or bias.shape == weight.shape
        return self._append(Norm(self._like(x, weight.name), x, weight, bias, eps, centered))

    def linear(
        self, x: Buffer, weight: Tensor, bias: Tensor | None = None, *, sensitive: bool = False
    ) -> Buffer:
        assert weight.columns == x.width and (bias is None or bias.shape == (weight.rows,))
        out = self._buffer(weight.name, x.rows, weight.rows)
        return self._append(Linear(out, x, weight, bias, sensitive))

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
        """Appends a mixture of experts. `weights` has the gates, the ups and the downs."""
        gates, ups, downs = weights
        assert x.rows is scores.rows is Rows.TOKENS and 0 < used <= scores.width
        for stack in weights:
            assert len(stack) == scores.width
            assert len({(tensor.type, tensor.shape) for tensor in stack}) == 1
        assert gates[0].shape == ups[0].shape == downs[0].shape[::-1] and gates[0].columns == x.width
        out = self._like(x, "experts")
        return self._append(Experts(out, x, scores, gates, ups, downs, function, used, normalized))

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return x if factor == 1 else self._append(Scale(self._like(x, "scale"), x, factor))

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        assert (x.rows, x.width) == (y.rows, y.width)
        return self._append(Add(self._like(x, "add"), x, y))

    def select_rows(self, x: Buffer) -> Buffer:
        assert x.rows is Rows.TOKENS
        return self._append(SelectRows(self._buffer("select_rows", Rows.OUTPUTS, x.width), x))

    def finish(self, context_length: int, hidden: Buffer | None = None) -> Plan:
        """Returns the plan. Its output is the last op's, and so are its hidden states by default."""
        hidden = hidden or self._ops[-1].out
        assert self._ops[-1].out.rows is hidden.rows is Rows.OUTPUTS
        rows_needed = {"tokens": 1, "positions": context_length, "segments": 2}
        assert all(op.table.rows >= rows_needed[op.index] for op in self._ops if isinstance(op, Embed))
        return Plan(tuple(self._ops), context_length, hidden)

    def _buffer(self, name: str, rows: Rows, width: int) -> Buffer:
        return Buffer(f"{len(self._ops)}:{name}", rows, width)

    def _like(self, x: Buffer, name: str) -> Buffer:
        return self._buffer(name, x.rows, x.width)

    def _append(self, op: Op) -> Buffer:
        self._ops.append(op)
        return op.out
