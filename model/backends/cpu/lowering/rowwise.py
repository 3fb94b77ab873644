"""Lowers the ops that are one kernel with a job for each row."""

from octavo.model.backends.cpu.kernels import embed, rowwise
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.plan import ops


def lower_embed(builder: ProgramBuilder, op: ops.Embed) -> None:
    table = builder.weights.matrix(op.table)
    layout = builder.weights.layout(op.table)
    indices = getattr(builder.inputs, op.index)
    builder.add_rowwise(
        op.out.rows, Call(embed.embed, out=op.out, table=table, indices=indices, layout=layout)
    )


def lower_norm(builder: ProgramBuilder, op: ops.Norm) -> None:
    size = op.weight.columns
    call = Call(
        rowwise.norm,
        out=op.out,
        x=op.x,
        affine=builder.weights.vectors([op.weight, op.bias], [size, size]),
        width=op.x.width,
        size=size,
        eps=op.eps,
        centered=op.centered,
    )
    builder.add_rowwise(op.out.rows, call)


def lower_activation(builder: ProgramBuilder, op: ops.Activation) -> None:
    call = Call(rowwise.activation, out=op.out, x=op.x, up=op.up, width=op.x.width, function=op.function)
    builder.add_rowwise(op.out.rows, call)


def lower_scale(builder: ProgramBuilder, op: ops.Scale) -> None:
    builder.add_rowwise(
        op.out.rows, Call(rowwise.scale, out=op.out, x=op.x, width=op.x.width, factor=op.factor)
    )


def lower_add(builder: ProgramBuilder, op: ops.Add) -> None:
    builder.add_rowwise(op.out.rows, Call(rowwise.add, out=op.out, x=op.x, y=op.y, width=op.x.width))


def lower_select_rows(builder: ProgramBuilder, op: ops.SelectRows) -> None:
    indices = builder.inputs.output_rows
    call = Call(rowwise.select_rows, out=op.out, x=op.x, indices=indices, width=op.x.width)
    builder.add_rowwise(op.out.rows, call)


LOWERINGS: dict[type[ops.Op], Lowering] = {
    ops.Embed: lower_embed,
    ops.Norm: lower_norm,
    ops.Activation: lower_activation,
    ops.Scale: lower_scale,
    ops.Add: lower_add,
    ops.SelectRows: lower_select_rows,
}
