"""Lowers attention: store the new keys and values, attend, and merge any splits of the keys."""

import numpy as np

from octavo.model.backends.cpu.kernels.attention import kv_cache, paged
from octavo.model.backends.cpu.kernels.call import Call
from octavo.model.backends.cpu.lowering.builder import ProgramBuilder
from octavo.model.backends.cpu.runtime.program import Phase
from octavo.model.plan import ops
from octavo.model.plan.ops import Rows


def lower_attention(builder: ProgramBuilder, op: ops.Attention) -> None:
    """Allocates one layer's KV cache, and adds its three calls."""
    inputs = builder.inputs
    heads = kv_cache.HeadLayout(op.heads, op.kv_heads, op.head_size, op.kv_type)
    params = paged.AttentionParams(op.scale, op.window, op.cap, op.causal)
    cache = builder.memory.zeros((builder.capacity.pages, op.kv_heads * 2 * heads.kv_block_bytes), np.uint8)
    builder.program.caches.append(cache)
    jobs = inputs.attention_jobs(heads)

    store = Call(
        kv_cache.store_kv,
        cache=cache,
        keys=op.k,
        values=op.v,
        positions=inputs.positions,
        table_starts=inputs.table_starts,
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
        table_starts=inputs.table_starts,
        page_tables=inputs.page_tables,
        row_ranges=jobs.row_ranges,
        job_counts=jobs.job_counts,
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
        heads=heads,
        params=params,
    )
    builder.add_rowwise(Rows.TOKENS, merge)
