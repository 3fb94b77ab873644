"""Lowers linear layers to matmuls. Neighbours with one input, such as Q, K and V, are fused into one."""

from collections.abc import Mapping, Sequence

from octavo.model.backends.cpu.kernels import matmul, quantize
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.builder import ProgramBuilder
from octavo.model.backends.cpu.runtime.program import Phase, View
from octavo.model.plan import ops
from octavo.model.plan.ops import Buffer, Rows
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import WeightType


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
    call = Call(matmul.matmul, out=out, x=x, weights=matrix, num_rows=num_rows, bias=bias, layout=layout)
    builder.add_phase(Phase([call], num_rows, per_slice=matmul.JOB_TOKENS, jobs_per_slice=len(matrix)))


def fused_output(builder: ProgramBuilder, rows: Rows, outputs: Mapping[Buffer, Tensor]) -> Buffer:
    """Makes the output of a matmul with these weights stacked. Each one's own output is a view of it."""
    widths = [builder.weights.padded_rows(weight) for weight in outputs.values()]
    fused = Buffer("+".join(output.name for output in outputs), rows, sum(widths))
    for number, output in enumerate(outputs):
        builder.program.views[output] = View(fused, sum(widths[:number]))
    return fused


def matmul_input(builder: ProgramBuilder, x: Buffer, weight_type: WeightType) -> Buffer:
    """Returns `x` as a matmul reads it: as it is for float weights, and else quantized to int8, once."""
    if weight_type.is_float:
        return x
    if x not in builder.quantized:
        out = Buffer(f"{x.name} as int8", x.rows, x.width // quantize.BLOCK * quantize.RECORD_WORDS)
        builder.add_blockwise(x, lambda n: Call(quantize.quantize, out=out, x=x, width=x.width, pieces=n))
        builder.quantized[x] = out
    return builder.quantized[x]
