"""Lowers the ops that keep a recurrent state. Each is a phase with the same jobs for every chunk."""

from collections.abc import Callable
from typing import Any

import numpy as np

from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.kernels.recurrent import conv, delta_rule
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.runtime.program import Phase
from octavo.model.plan import ops
from octavo.model.weights.tensor import Tensor


def add_recurrent(
    builder: ProgramBuilder, op: ops.Op, kernel: Callable[..., None], jobs_per_chunk: int, /, **arguments: Any
) -> None:
    """Allocates an op's states, and adds its phase. The kernel also gets the arrays of `runs.each_run`."""
    inputs = builder.inputs
    states = builder.caches.allocate(*op.caches)
    call = Call(kernel, states=states, runs=inputs.runs, first_runs=inputs.first_runs, **arguments)
    builder.add_phase(Phase([call], inputs.num_chunks, jobs_per_slice=jobs_per_chunk))


def lower_causal_conv(builder: ProgramBuilder, op: ops.CausalConv) -> None:
    width = op.x.width
    jobs = np.split(op.weight.values(), range(conv.JOB_COLUMNS, width, conv.JOB_COLUMNS))
    by_job = Tensor.from_array(op.weight.name, np.concatenate([columns.T.ravel() for columns in jobs]))
    add_recurrent(
        builder,
        op,
        conv.causal_conv,
        len(jobs),
        out=op.out,
        x=op.x,
        weights=builder.weights.vectors([by_job], [by_job.columns]),
        bias=builder.weights.vectors([op.bias], [width]) if op.bias else None,
        width=width,
        taps=op.taps,
        silu=op.silu,
    )


def lower_gated_delta_rule(builder: ProgramBuilder, op: ops.GatedDeltaRule) -> None:
    add_recurrent(
        builder,
        op,
        delta_rule.gated_delta_rule,
        op.value_heads,
        out=op.out,
        qkv=op.qkv,
        alpha=op.alpha,
        beta=op.beta,
        gate_weights=builder.weights.vectors([op.decay_rate, op.alpha_bias], [op.value_heads] * 2),
        heads=delta_rule.DeltaHeads(op.key_heads, op.key_size, op.value_heads, op.value_size),
        eps=op.eps,
    )


LOWERINGS: dict[type[ops.Op], Lowering] = {
    ops.CausalConv: lower_causal_conv,
    ops.GatedDeltaRule: lower_gated_delta_rule,
}
