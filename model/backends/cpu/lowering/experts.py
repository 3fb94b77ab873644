"""Lowers a mixture of experts (MoE): route, sort, a grouped feed-forward network, and combine."""

from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.cpu.kernels import experts, matmul, rowwise
from octavo.model.backends.cpu.kernels.call import Call, IndexBuffer
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.lowering.linear import fused_output, matmul_input
from octavo.model.backends.cpu.runtime.program import Phase
from octavo.model.plan import ops
from octavo.model.plan.ops import Buffer, Rows
from octavo.model.plan.ops.experts import ClampedSwiGlu
from octavo.model.weights.tensor import Tensor


class _Projection(NamedTuple):
    """One of the matrices that every expert has, and where the product goes."""

    out: Buffer
    weights: tuple[Tensor, ...]  # for each expert
    bias: Tensor | None


def lower_experts(builder: ProgramBuilder, op: ops.Experts) -> None:
    """Adds the phases of one layer. Rows are sorted by expert, so that an expert's weights are read once."""
    rows = op.x.rows
    num_experts = op.scores.width
    top_k = op.router.used
    builder.program.max_top_k = max(builder.program.max_top_k, top_k)

    topk_ids = IndexBuffer("topk_ids", rows, top_k)
    topk_weights = Buffer("topk_weights", rows, top_k)
    route = Call(
        experts.route,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        router_logits=op.scores,
        selection_bias=builder.weights.vectors([op.selection_bias], [num_experts])
        if op.selection_bias
        else None,
        scales=builder.weights.vectors([op.scales], [num_experts]) if op.scales else None,
        num_experts=num_experts,
        router=op.router,
    )
    builder.add_rowwise(rows, route)
    for stack in filter(None, (op.gates, op.ups)):
        matmul_input(builder, op.x, stack[0].type)  # now, so that any quantizing shares the router's phase

    max_routes = builder.capacity.tokens * top_k
    sorted_rows = IndexBuffer("sorted_rows", rows, top_k)
    source_rows = builder.memory.zeros((max_routes,), np.int32)
    tasks = builder.memory.zeros((num_experts + max_routes // matmul.JOB_TOKENS, 3), np.int32)
    num_tasks = builder.memory.zeros((1,), np.int64)
    sort = Call(
        experts.sort,
        sorted_rows=sorted_rows,
        topk_ids=topk_ids,
        source_rows=source_rows,
        tasks=tasks,
        num_tokens=builder.inputs.num_rows[rows],
        num_routes=builder.inputs.num_rows[Rows.ROUTES],
        num_tasks=num_tasks,
        num_experts=num_experts,
        top_k=top_k,
    )
    builder.add_single_job(sort)

    expert_outputs = _feed_forward(builder, op, source_rows, tasks, num_tasks)

    combine = Call(
        experts.combine,
        out=op.out,
        expert_outputs=expert_outputs,
        topk_weights=topk_weights,
        sorted_rows=sorted_rows,
        width=op.x.width,
        top_k=top_k,
    )
    builder.add_rowwise(rows, combine)


def _feed_forward(
    builder: ProgramBuilder,
    op: ops.Experts,
    source_rows: NDArray[np.int32],
    tasks: NDArray[np.int32],
    num_tasks: NDArray[np.int64],
) -> Buffer:
    """Adds each expert's feed-forward network over its own rows of the input, and returns the output."""

    def project(x: Buffer, *projections: _Projection) -> None:
        """Adds one matmul, for projections whose weights have one type."""
        first_expert = {each.out: each.weights[0] for each in projections}
        layout = builder.weights.layout(projections[0].weights[0])
        by_expert = zip(*(each.weights for each in projections), strict=True)
        matrix = builder.weights.matrix(*chain.from_iterable(by_expert))
        groups_per_expert = len(matrix) // op.scores.width
        biases = [each.bias for each in projections]
        widths = [builder.weights.padded_rows(weight) for weight in first_expert.values()]
        call = Call(
            matmul.expert_matmul,
            out=fused_output(builder, Rows.ROUTES, first_expert),
            x=matmul_input(builder, x, layout.type),
            weights=matrix,
            tasks=tasks,
            source_rows=None if x.rows is Rows.ROUTES else source_rows,
            bias=builder.weights.table(biases, widths) if any(biases) else None,
            layout=layout,
            groups_per_expert=groups_per_expert,
        )
        builder.add_phase(Phase([call], num_tasks, jobs_per_slice=groups_per_expert))

    width = op.ups[0].rows
    gate = _Projection(Buffer("gate", Rows.ROUTES, width), op.gates, op.gate_bias)
    up = _Projection(Buffer("up", Rows.ROUTES, width), op.ups, op.up_bias)
    down = _Projection(Buffer("down", Rows.ROUTES, op.x.width), op.downs, op.down_bias)
    for _, of_one_type in groupby([gate, up] if op.gates else [up], lambda each: each.weights[0].type):
        project(op.x, *of_one_type)
    activated = Buffer("activated", Rows.ROUTES, width)
    builder.add_rowwise(Rows.ROUTES, _activation(op, activated, gate.out, up.out))
    project(activated, down)
    return down.out


def _activation(op: ops.Experts, out: Buffer, gate: Buffer, up: Buffer) -> Call:
    if isinstance(op.function, ClampedSwiGlu):
        alpha, limit = op.function
        return Call(
            experts.clamped_swiglu, out=out, gate=gate, up=up, width=out.width, alpha=alpha, limit=limit
        )
    x, multiplier = (gate, up) if op.gates else (up, None)
    return Call(
        rowwise.activation, out=out, x=x, up=multiplier, width=out.width, pieces=1, function=op.function
    )


LOWERINGS: dict[type[ops.Op], Lowering] = {ops.Experts: lower_experts}
