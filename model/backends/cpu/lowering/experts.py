"""Lowers a mixture of experts (MoE): route, sort, a grouped feed-forward network, and combine."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.cpu.kernels import experts, matmul, rowwise
from octavo.model.backends.cpu.kernels.call import Call, IndexBuffer
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.lowering.linear import fused_output, matmul_input
from octavo.model.backends.cpu.runtime.program import Phase
from octavo.model.plan import ops
from octavo.model.plan.ops import Buffer, Rows
from octavo.model.weights.tensor import Tensor


def lower_experts(builder: ProgramBuilder, op: ops.Experts) -> None:
    """Adds the phases of one layer. Rows are sorted by expert, so that an expert's weights are read once."""
    num_experts = op.scores.width
    top_k = op.used
    builder.program.max_top_k = max(builder.program.max_top_k, top_k)

    topk_ids = IndexBuffer("topk_ids", Rows.TOKENS, top_k)
    topk_weights = Buffer("topk_weights", Rows.TOKENS, top_k)
    route = Call(
        experts.route,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        router_logits=op.scores,
        num_experts=num_experts,
        top_k=top_k,
        renormalize=op.normalized,
    )
    builder.add_rowwise(Rows.TOKENS, route)

    max_routes = builder.capacity.tokens * top_k
    sorted_rows = IndexBuffer("sorted_rows", Rows.TOKENS, top_k)
    source_rows = builder.memory.zeros((max_routes,), np.int32)
    tasks = builder.memory.zeros((num_experts + max_routes // matmul.JOB_TOKENS, 3), np.int32)
    num_tasks = builder.memory.zeros((1,), np.int64)
    sort = Call(
        experts.sort,
        sorted_rows=sorted_rows,
        topk_ids=topk_ids,
        source_rows=source_rows,
        tasks=tasks,
        num_tokens=builder.inputs.num_rows[Rows.TOKENS],
        num_routes=builder.inputs.num_rows[Rows.ROUTES],
        num_tasks=num_tasks,
        num_experts=num_experts,
        top_k=top_k,
    )
    builder.add_single_job(sort)

    routed = Buffer("routed", Rows.ROUTES, op.x.width)
    permute = Call(rowwise.select_rows, out=routed, x=op.x, indices=source_rows, width=op.x.width)
    builder.add_rowwise(Rows.ROUTES, permute)
    expert_outputs = _feed_forward(builder, op, routed, tasks, num_tasks)

    combine = Call(
        experts.combine,
        out=op.out,
        expert_outputs=expert_outputs,
        topk_weights=topk_weights,
        sorted_rows=sorted_rows,
        width=op.x.width,
        top_k=top_k,
    )
    builder.add_rowwise(Rows.TOKENS, combine)


def _feed_forward(
    builder: ProgramBuilder,
    op: ops.Experts,
    x: Buffer,
    tasks: NDArray[np.int32],
    num_tasks: NDArray[np.int64],
) -> Buffer:
    """Adds each expert's gated feed-forward network over its own rows of `x`, and returns the output."""

    def project(x: Buffer, outputs: Mapping[Buffer, tuple[Tensor, ...]]) -> None:
        """Adds one matmul. Each output comes with a weight for each expert, and all have one type."""
        first_expert = {output: weights[0] for output, weights in outputs.items()}
        layout = builder.weights.layout(next(iter(first_expert.values())))
        by_expert = zip(*outputs.values(), strict=True)
        matrix = builder.weights.matrix(*chain.from_iterable(by_expert))
        groups_per_expert = len(matrix) // op.scores.width
        call = Call(
            matmul.expert_matmul,
            out=fused_output(builder, Rows.ROUTES, first_expert),
            x=matmul_input(builder, x, layout.type),
            weights=matrix,
            tasks=tasks,
            layout=layout,
            groups_per_expert=groups_per_expert,
        )
        builder.add_phase(Phase([call], num_tasks, jobs_per_slice=groups_per_expert))

    width = op.gates[0].rows
    gate = Buffer("gate", Rows.ROUTES, width)
    up = Buffer("up", Rows.ROUTES, width)
    activated = Buffer("activated", Rows.ROUTES, width)
    down = Buffer("down", Rows.ROUTES, x.width)
    if op.gates[0].type == op.ups[0].type:
        project(x, {gate: op.gates, up: op.ups})
    else:
        project(x, {gate: op.gates})
        project(x, {up: op.ups})
    activation = Call(rowwise.activation, out=activated, x=gate, up=up, width=width, function=op.function)
    builder.add_rowwise(Rows.ROUTES, activation)
    project(activated, {down: op.downs})
    return down


LOWERINGS: dict[type[ops.Op], Lowering] = {ops.Experts: lower_experts}
