"""Lowers attention: store the new keys and values, attend, and merge any splits of the keys."""

import numpy as np

from octavo.model.backends.cpu.kernels.attention import kv_cache, paged, rope
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.attention_inputs import (
    AttentionJobs,
    LastKeys,
    MropeTable,
    OutputPositions,
    RopeTable,
)
from octavo.model.backends.cpu.lowering.builder import Lowering, ProgramBuilder
from octavo.model.backends.cpu.runtime.inputs import Inputs
from octavo.model.backends.cpu.runtime.program import Phase
from octavo.model.plan import ops
from octavo.model.plan.int8_attention import KEY_BLOCK
from octavo.model.plan.ops import Buffer, Rows
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes, Floats


def lower_attention(builder: ProgramBuilder, op: ops.Attention) -> None:
    """Allocates one layer's KV cache, and adds its three calls."""
    inputs = builder.inputs
    cache = builder.caches.allocate(*op.caches)
    builder.kv_caches[op.out.name] = (op, cache)
    store = Call(
        kv_cache.store_kv,
        cache=cache,
        keys=op.k,
        values=op.v,
        positions=inputs.positions,
        table_starts=inputs.table_starts[builder.capacity.kind_of(*op.caches)],
        page_tables=inputs.page_tables,
        heads=_head_layout(op),
    )
    builder.add_rowwise(Rows.TOKENS, store)
    _attend(builder, op.out, op.q, op, cache)


def lower_shared_attention(builder: ProgramBuilder, op: ops.SharedAttention) -> None:
    _attend(builder, op.out, op.q, *builder.kv_caches[op.source])


def _attend(builder: ProgramBuilder, out: Buffer, q: Buffer, op: ops.Attention, cache: Bytes) -> None:
    """Adds the two calls that attend over the cache of `op`, with its options."""
    assert out.width == q.width == op.q.width
    heads = _head_layout(op)
    params = paged.AttentionParams(op.scale, op.window, op.cap, op.causal)
    places = _places(builder, q.rows)
    jobs = builder.inputs.derive(AttentionJobs, heads, q.rows, op.causal and not op.window)
    sinks = builder.weights.vectors([op.sinks], [op.heads]) if op.sinks else None

    attend = Call(
        paged.attend,
        out=out,
        q=q,
        cache=cache,
        split_states=jobs.split_states,
        positions=places.positions,
        chunk_ends=places.chunk_ends,
        last_keys=builder.inputs.derive(LastKeys, q.rows).positions if op.whole_images else None,
        table_starts=places.table_starts[builder.capacity.kind_of(*op.caches)],
        page_tables=builder.inputs.page_tables,
        row_order=jobs.row_order,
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
        out=out,
        split_states=jobs.split_states,
        positions=places.positions,
        chunk_ends=places.chunk_ends,
        sinks=sinks,
        heads=heads,
        params=params,
    )
    builder.add_phase(Phase([merge], jobs.num_split_rows, jobs_per_slice=op.kv_heads))


def _head_layout(op: ops.Attention) -> kv_cache.HeadLayout:
    return kv_cache.HeadLayout(op.heads, op.kv_heads, op.head_size, op.kv_type)


def _places(builder: ProgramBuilder, rows: Rows) -> Inputs | OutputPositions:
    """Gives the arrays that say where each of these rows lies in its sequence."""
    return builder.inputs if rows is Rows.TOKENS else builder.inputs.derive(OutputPositions)


def _padded_bias(builder: ProgramBuilder, bias: Tensor) -> Floats:
    """Repeats the first and the last column, so that any block of keys finds its biases side by side."""
    padded = np.pad(bias.values(), [(0, 0), (KEY_BLOCK, KEY_BLOCK)], "edge")
    return builder.weights.vectors([Tensor.from_array(bias.name, padded.ravel())], [padded.size])


def lower_rotary(builder: ProgramBuilder, op: ops.Rotary) -> None:
    if op.rope.axes:
        table = builder.inputs.derive(MropeTable, op.rope)
        cos_sin = table.cos_sin
        positions = table.rows if op.x.rows is Rows.TOKENS else builder.inputs.output_rows
    else:
        cos_sin = builder.inputs.derive(RopeTable, op.rope).cos_sin
        positions = _places(builder, op.x.rows).positions
    call = Call(
        rope.rotary,
        out=op.out,
        x=op.x,
        cos_sin=cos_sin,
        positions=positions,
        width=op.x.width,
        head_size=op.head_size,
        pairs=len(op.rope.frequencies),
    )
    builder.add_rowwise(op.out.rows, call)


LOWERINGS: dict[type[ops.Op], Lowering] = {
    ops.Attention: lower_attention,
    ops.SharedAttention: lower_shared_attention,
    ops.Rotary: lower_rotary,
}
