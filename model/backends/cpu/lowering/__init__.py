"""Lowers a plan to a program: chooses the kernels for each op, and gives them their arguments."""

from collections.abc import Hashable
from itertools import groupby
from typing import cast

import numpy as np

from octavo.model.backends.cpu.kernels import embed, rowwise
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.attention import lower_attention
from octavo.model.backends.cpu.lowering.builder import ProgramBuilder
from octavo.model.backends.cpu.lowering.collectives import Collectives
from octavo.model.backends.cpu.lowering.experts import lower_experts
from octavo.model.backends.cpu.lowering.linear import lower_linears
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.memory import Allocator
from octavo.model.backends.cpu.runtime.program import Program
from octavo.model.backends.cpu.weights import Weights
from octavo.model.backends.link import Link
from octavo.model.plan import Plan, ops
from octavo.model.plan.batch import Capacity
from octavo.model.plan.ops import Op, Rope, unsupported_op
from octavo.model.weights.types import Floats


def lower(
    plan: Plan, capacity: Capacity, inputs: Inputs, weights: Weights, memory: Allocator, link: Link | None
) -> Program:
    """Builds the program for a plan. An op that has no kernel here is refused by name."""
    builder = ProgramBuilder(capacity, inputs, weights, memory)
    collectives = Collectives(builder, link) if link else None
    for _, neighbours in groupby(plan.ops, _fusion_key):
        group = list(neighbours)
        match op := group[0]:
            case ops.Linear():
                lower_linears(builder, cast(list[ops.Linear], group))
            case ops.Attention():
                lower_attention(builder, op)
            case ops.Experts():
                lower_experts(builder, op)
            case ops.AllReduce() | ops.Send() | ops.Receive() | ops.Gather():
                assert collectives is not None
                collectives.lower(op)
            case _:
                builder.add_rowwise(op.out.rows, _rowwise_call(builder, op))
    return builder.program


def _fusion_key(op: Op) -> Hashable:
    """Returns a key that only linears with one input and one weight type have in common."""
    return (op.x, op.weight.type) if isinstance(op, ops.Linear) else op.out


def _rowwise_call(builder: ProgramBuilder, op: Op) -> Call:
    """Returns the call for an op that is one kernel with a job for each row."""
    inputs = builder.inputs
    weights = builder.weights
    match op:
        case ops.Embed():
            table = weights.matrix(op.table)
            indices = getattr(inputs, op.index)
            return Call(
                embed.embed, out=op.out, table=table, indices=indices, layout=weights.layout(op.table)
            )
        case ops.Norm():
            size = op.weight.columns
            return Call(
                rowwise.norm,
                out=op.out,
                x=op.x,
                affine=weights.vectors([op.weight, op.bias], [size, size]),
                width=op.x.width,
                size=size,
                eps=op.eps,
                centered=op.centered,
            )
        case ops.Rotary():
            return Call(
                rowwise.rotary,
                out=op.out,
                x=op.x,
                cos_sin=_rope_table(builder, op.rope),
                positions=inputs.positions,
                width=op.x.width,
                head_size=op.head_size,
                pairs=len(op.rope.frequencies),
            )
        case ops.Activation():
            return Call(
                rowwise.activation, out=op.out, x=op.x, up=op.up, width=op.x.width, function=op.function
            )
        case ops.Scale():
            return Call(rowwise.scale, out=op.out, x=op.x, width=op.x.width, factor=op.factor)
        case ops.Add():
            return Call(rowwise.add, out=op.out, x=op.x, y=op.y, width=op.x.width)
        case ops.SelectRows():
            return Call(rowwise.select_rows, out=op.out, x=op.x, indices=inputs.output_rows, width=op.x.width)
    raise unsupported_op("--backend cpu", op)


def _rope_table(builder: ProgramBuilder, rope: Rope) -> Floats:
    """Returns the cosines and sines of every position, [context, 2, pairs], which layers share."""
    if rope not in builder.rope_tables:
        table = builder.memory.zeros((builder.capacity.context, 2, len(rope.frequencies)), np.float32)
        for start in range(0, len(table), 4096):  # in pieces, since the angles are float64
            piece = table[start : start + 4096]
            piece[...] = rope.table(start + np.arange(len(piece)))
        builder.rope_tables[rope] = table
    return builder.rope_tables[rope]
