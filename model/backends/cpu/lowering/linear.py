"""Lowers linear layers to matmuls. Neighbours with one input, such as Q, K and V, are fused into one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from octavo.model.backends.cpu.kernels import int16_matmul, matmul, quantize
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.builder import ProgramBuilder
from octavo.model.backends.cpu.runtime.program import Phase, View
from octavo.model.plan import Plan, ops
from octavo.model.plan.ops import Buffer, Op, Rows
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import WeightType
from octavo.model.weights.types.int16 import INT16


def with_int16_weights(plan: Plan) -> Plan:
    """Converts the float weights of linears to INT16, where they are whole blocks and not sensitive."""
    converted = cache(partial(Tensor.converted, kind=INT16))  # so that a shared weight stays shared

    def convert(op: Op) -> Op:
        if isinstance(op, ops.Linear) and op.weight.type.is_float:
            suits = not op.sensitive and op.weight.columns % INT16.block_size == 0
            return op.with_weights({op.weight: converted(op.weight)}) if suits else op
        return op

    return replace(plan, ops=tuple(map(convert, plan.ops)))


def lower_linears(builder: ProgramBuilder, linears: Sequence[ops.Linear]) -> None:
    """Adds one matmul for linears that have the same input and the same weight type."""
    weights = builder.weights
    first = linears[0]
    out = fused_output(builder, first.x.rows, {op.out: op.weight for op in linears})
    x = matmul_input(builder, first.x, first.weight.type)
    matrix = weights.matrix(*(op.weight for op in linears))
    bias = None
    if any(op.bias for op in linears):
        widths = [weights.padded_rows(op.weight) for op in linears]
        bias = weights.vectors([op.bias for op in linears], widths)
    num_rows = builder.inputs.num_rows[x.rows]
    layout = weights.layout(first.weight)
    kernel = int16_matmul.int16_matmul if layout.type is INT16 else matmul.matmul
    call = Call(kernel, out=out, x=x, weights=matrix, num_rows=num_rows, bias=bias, layout=layout)
    builder.add_phase(Phase([call], num_rows, per_slice=matmul.JOB_TOKENS, jobs_per_slice=len(matrix)))


def fused_output(builder: ProgramBuilder, rows: Rows, outputs: Mapping[Buffer, Tensor]) -> Buffer:
    """Makes the output of a matmul with these weights stacked. Each one's own output is a view of it."""
    widths = [builder.weights.padded_rows(weight) for weight in outputs.values()]
    fused = Buffer("+".join(output.name for output in outputs), rows, sum(widths))
    for number, output in enumerate(outputs):
        builder.program.views[output] = View(fused, sum(widths[:number]))
    return fused


def matmul_input(builder: ProgramBuilder, x: Buffer, weight_type: WeightType) -> Buffer:
    """Returns `x` as a matmul reads it: as it is for float weights, and else rounded to integers."""
    if weight_type.is_float:
        return x
    if weight_type is INT16:
        out = Buffer(f"{x.name} as int16", x.rows, int16_matmul.rounded_width(x.width))
        in_pieces = partial(Call, int16_matmul.round_to_int16, out=out, x=x, width=x.width)
        builder.add_blockwise(x, lambda pieces: in_pieces(pieces=pieces), INT16.block_size)
        return out
    if x not in builder.quantized:
        out = Buffer(f"{x.name} as int8", x.rows, x.width // quantize.BLOCK * quantize.RECORD_WORDS)
        builder.add_blockwise(x, lambda n: Call(quantize.quantize, out=out, x=x, width=x.width, pieces=n))
        builder.quantized[x] = out
    return builder.quantized[x]
