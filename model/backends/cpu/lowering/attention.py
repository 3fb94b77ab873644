"""Lowers attention: store the new keys and values, attend, and merge any splits of the keys."""

import numpy as np

from octavo.model.backends.cpu.kernels.attention import kv_cache, paged, rope
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.runtime.program import Phase
from octavo.model.plan import ops
from octavo.model.plan.ops import Rope, Rows
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Floats


def lower_attention(builder: ProgramBuilder, op: ops.Attention) -> None:
    """Allocates one layer's KV cache, and adds its three calls."""
    inputs = builder.inputs
    heads = kv_cache.HeadLayout(op.heads, op.kv_heads, op.head_size, op.kv_type)
    params = paged.AttentionParams(op.scale, op.window, op.cap, op.causal)
    cache = builder.caches.allocate(*op.caches)
    table_starts = inputs.table_starts[builder.capacity.kind_of(*op.caches)]
    jobs = inputs.attention_jobs(heads)
    sinks = builder.weights.vectors([op.sinks], [op.heads]) if op.sinks else None

    store = Call(
        kv_cache.store_kv,
        cache=cache,
        keys=op.k,
        values=op.v,
        positions=inputs.positions,
        table_starts=table_starts,
        page_tables=inputs.page_tables,
        heads=heads,
    )
    builder.add_rowwise(Rows.TOKENS, store)

    attend = Call(
        paged.attend,
        out=op.out,
        q=op.q,
        cache=cache,
        split_states=jobs.split_states,
        positions=inputs.positions,
        chunk_ends=inputs.chunk_ends,
        table_starts=table_starts,
        page_tables=inputs.page_tables,
        row_ranges=jobs.row_ranges,
        job_counts=jobs.job_counts,
        sinks=sinks,
        position_bias=_padded_bias(builder, op.position_bias) if op.position_bias else None,
        heads=heads,
        params=params,
    )
    builder.add_phase(Phase([attend], jobs.job_counts, jobs_per_slice=op.kv_heads))

    merge = Call(
        paged.merge_splits,
        out=op.out,
        split_states=jobs.split_states,
        positions=inputs.positions,
        chunk_ends=inputs.chunk_ends,
        job_counts=jobs.job_counts,
        sinks=sinks,
        heads=heads,
        params=params,
    )
    builder.add_rowwise(Rows.TOKENS, merge)


def _padded_bias(builder: ProgramBuilder, bias: Tensor) -> Floats:
    """Repeats the first and the last column, so that any block of keys finds its biases side by side."""
    padded = np.pad(bias.values(), [(0, 0), (paged.KEY_BLOCK, paged.KEY_BLOCK)], "edge")
    return builder.weights.vectors([Tensor.from_array(bias.name, padded.ravel())], [padded.size])


def lower_rotary(builder: ProgramBuilder, op: ops.Rotary) -> None:
    call = Call(
        rope.rotary,
        out=op.out,
        x=op.x,
        cos_sin=_rope_table(builder, op.rope),
        positions=builder.inputs.positions,
        width=op.x.width,
        head_size=op.head_size,
        pairs=len(op.rope.frequencies),
    )
    builder.add_rowwise(op.out.rows, call)


def _rope_table(builder: ProgramBuilder, angles: Rope) -> Floats:
    """Returns the cosines and sines of every position, [context, 2, pairs], which layers share."""
    if angles not in builder.rope_tables:
        table = builder.memory.zeros((builder.capacity.context, 2, len(angles.frequencies)), np.float32)
        for start in range(0, len(table), 4096):  # in pieces, since the angles are float64
            piece = table[start : start + 4096]
            piece[...] = angles.table(start + np.arange(len(piece)))
        builder.rope_tables[angles] = table
    return builder.rope_tables[angles]


LOWERINGS: dict[type[ops.Op], Lowering] = {ops.Attention: lower_attention, ops.Rotary: lower_rotary}
