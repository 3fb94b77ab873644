"""Lowers the ops that are one kernel with a job for each row."""

from functools import partial

import numpy as np

from octavo.model.backends.cpu.kernels import embed, rowwise
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.runtime.program import View
from octavo.model.plan import ops


def lower_embed(builder: ProgramBuilder, op: ops.Embed) -> None:
    table = builder.weights.matrix(op.table)
    layout = builder.weights.layout(op.table)
    indices = getattr(builder.inputs, op.index)
    builder.add_rowwise(
        op.out.rows, Call(embed.embed, out=op.out, table=table, indices=indices, layout=layout)
    )


def lower_norm(builder: ProgramBuilder, op: ops.Norm) -> None:
    weight_width = op.weight.columns if op.weight else 0
    call = Call(
        rowwise.norm,
        out=op.out,
        x=op.x,
        affine=builder.weights.vectors([op.weight, op.bias], [weight_width] * 2) if op.weight else None,
        width=op.x.width,
        size=op.size,
        weight_width=weight_width,
        eps=op.eps,
        centered=op.centered,
    )
    builder.add_rowwise(op.out.rows, call)


def lower_activation(builder: ProgramBuilder, op: ops.Activation) -> None:
    width = op.out.width
    if op.x.width == width:
        in_pieces = partial(Call, rowwise.activation, out=op.out, x=op.x, up=op.up, function=op.function)
        builder.add_blockwise(op.out, lambda pieces: in_pieces(width=width, pieces=pieces))
    else:
        call = Call(
            rowwise.gate_heads,
            out=op.out,
            x=op.x,
            up=op.up,
            heads=op.x.width,
            size=width // op.x.width,
            function=op.function,
        )
        builder.add_rowwise(op.out.rows, call)


def lower_scale(builder: ProgramBuilder, op: ops.Scale) -> None:
    builder.add_rowwise(
        op.out.rows, Call(rowwise.scale, out=op.out, x=op.x, width=op.x.width, factor=op.factor)
    )


def lower_scale_by_position(builder: ProgramBuilder, op: ops.ScaleByPosition) -> None:
    values = op.factors(builder.capacity.context)
    factors = builder.memory.zeros(values.shape, np.float32)
    factors[:] = values
    call = Call(
        rowwise.scale_by_position,
        out=op.out,
        x=op.x,
        factors=factors,
        positions=builder.inputs.positions,
        width=op.x.width,
        period=op.period,
    )
    builder.add_rowwise(op.out.rows, call)


def lower_add(builder: ProgramBuilder, op: ops.Add) -> None:
    builder.add_rowwise(op.out.rows, Call(rowwise.add, out=op.out, x=op.x, y=op.y, width=op.x.width))


def lower_slice_columns(builder: ProgramBuilder, op: ops.SliceColumns) -> None:
    """Makes the slice a view, so that nothing is copied."""
    views = builder.program.views
    base, first_column = views.get(op.x, View(op.x, 0))
    views[op.out] = View(base, first_column + op.start)


def lower_select_rows(builder: ProgramBuilder, op: ops.SelectRows) -> None:
    indices = builder.inputs.output_rows
    call = Call(rowwise.select_rows, out=op.out, x=op.x, indices=indices, width=op.x.width)
    builder.add_rowwise(op.out.rows, call)


LOWERINGS: dict[type[ops.Op], Lowering] = {
    ops.Embed: lower_embed,
    ops.Norm: lower_norm,
    ops.Activation: lower_activation,
    ops.Scale: lower_scale,
    ops.ScaleByPosition: lower_scale_by_position,
    ops.Add: lower_add,
    ops.SliceColumns: lower_slice_columns,
    ops.SelectRows: lower_select_rows,
}
