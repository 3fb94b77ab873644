"""Splits a plan by heads, by feed-forward columns and by vocabulary.

A product that leads into a split part keeps some of its rows. The product that leads out keeps the matching
columns, and so gives a partial sum, which an all-reduce completes. Every rank does all the rest.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from octavo.model.plan import Plan, ops
from octavo.model.plan.ops import Buffer, Op, Rows, inputs_of
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes

_ELEMENTWISE = (ops.Rotary, ops.Norm, ops.Activation, ops.Scale, ops.SelectRows)  # or head by head


class _Part(NamedTuple):
    """Buffers whose columns are dealt out together, in `units` that cannot be cut."""

    buffers: list[Buffer]
    units: int
    name: str


def most_ranks(plan: Plan) -> tuple[int, str]:
    """And what sets that limit."""
    return min((part.units, part.name) for part in _parts(plan))


def split(plan: Plan, group: tuple[int, ...], place: int) -> tuple[Plan, range]:
    """Also returns the tokens that this rank embeds."""
    spans = {
        buffer: _shares(buffer.width, part.units, len(group))[place]
        for part in _parts(plan)
        for buffer in part.buffers
    }
    vocabulary = _shares(plan.vocab_size, plan.vocab_size, len(group))
    tables: dict[Tensor, Tensor] = {}
    own: dict[Buffer, Buffer] = {buffer: replace(buffer, width=len(span)) for buffer, span in spans.items()}
    result: list[Op] = []

    def of_vocabulary(table: Tensor) -> Tensor:
        return tables.setdefault(table, _with_zero_row(_outputs(table, vocabulary[place])))

    def summed(op: ops.Embed | ops.Linear | ops.Experts) -> None:
        part = replace(op.out, name=f"part of {op.out.name}")
        result.extend([replace(op, out=part), ops.AllReduce(op.out, part, group)])

    for whole in plan.ops:
        op = replace(whole, **{k: own.get(v, v) for k, v in vars(whole).items() if isinstance(v, Buffer)})  # type: ignore[arg-type]
        if isinstance(op, ops.Embed) and op.index == "tokens":
            summed(replace(op, table=of_vocabulary(op.table)))
        elif isinstance(op, ops.Experts):
            span = _shares(op.gates[0].rows, _expert_units(op), len(group))[place]
            gates, ups = (tuple(_outputs(each, span) for each in kind) for kind in (op.gates, op.ups))
            summed(replace(op, gates=gates, ups=ups, downs=tuple(each.inputs(span) for each in op.downs)))
        elif not (isinstance(op, ops.Linear) and isinstance(whole, ops.Linear)):
            result.append(op)
        elif whole.x in spans:
            summed(replace(op, weight=op.weight.inputs(spans[whole.x]), bias=None if place else op.bias))
        elif whole.out in spans:
            span = spans[whole.out]
            result.append(
                replace(op, weight=_outputs(op.weight, span), bias=op.bias and _outputs(op.bias, span))
            )
        elif op.x is plan.hidden and plan.generates:
            assert op.bias is None and op.weight.rows == plan.vocab_size
            logits = replace(op.out, width=len(vocabulary[place]) + 1)
            result.append(replace(op, out=logits, weight=of_vocabulary(op.weight)))
            if place:
                result.append(ops.Send(Buffer("sent", Rows.OUTPUTS, 1), logits, group[0]))
                break
            result.append(ops.Gather(op.out, logits, group, tuple(map(len, vocabulary))))
        else:
            result.append(op)
    return replace(plan, ops=tuple(result)), vocabulary[place]


def _parts(plan: Plan) -> Iterator[_Part]:
    """Each layer's attention and feed-forward network. A classifier's head is too small to be worth it."""
    maker = {op.out: op for op in plan.ops}

    def sources(buffer: Buffer) -> Iterator[Op]:
        """The ops between the products that lead to the buffer, and it."""
        if isinstance(op := maker[buffer], (*_ELEMENTWISE, ops.Attention)):
            yield op
            for each in inputs_of(op):
                yield from sources(each)

    for op in plan.ops:
        if op.out is plan.hidden:
            return
        if isinstance(op, ops.Experts):
            yield _Part([], _expert_units(op), f"its experts' columns, in blocks of {op.downs[0].type.name},")
        if not isinstance(op, ops.Linear):
            continue
        between, kind = list(sources(op.x)), op.weight.type
        buffers = [buffer for each in between for buffer in (each.out, *inputs_of(each))]
        blocks = op.x.width // kind.block_size
        for each in between:
            if isinstance(each, ops.Attention):
                units = math.gcd(each.kv_heads, blocks) if not kind.is_float else each.kv_heads
                reason = f", in whole blocks of {kind.name}," * (units < each.kv_heads)
                yield _Part(buffers, units, f"this model's KV heads{reason}")
        if between and isinstance(between[0], ops.Activation):
            yield _Part(buffers, blocks, f"this model's feed-forward columns, in blocks of {kind.name},")


def _expert_units(op: ops.Experts) -> int:
    return op.downs[0].columns // op.downs[0].type.block_size


def _shares(width: int, units: int, ranks: int) -> list[range]:
    """Later ranks get any that are over, since the first also serves HTTP."""
    edges = (units * rank // ranks * (width // units) for rank in range(ranks + 1))
    return [range(start, stop) for start, stop in pairwise(edges)]


def _outputs(tensor: Tensor, span: range) -> Tensor:
    return tensor.select(np.arange(span.start, span.stop))


def _with_zero_row(table: Tensor) -> Tensor:
    """In every weight type, bytes that are all zero mean zeros."""

    def read(start: int, stop: int) -> Bytes:
        rows = np.zeros((stop - start, table.type.nbytes(table.columns)), np.uint8)
        if start < table.rows:
            rows[: table.rows - start] = table.read(start, min(stop, table.rows))
        return rows

    return replace(table, shape=(table.rows + 1, table.columns), read=read)
