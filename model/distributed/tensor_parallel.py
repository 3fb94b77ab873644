"""Tensor parallelism: splits a plan by heads, by feed-forward columns and by vocabulary, as Megatron does.

A linear that leads into a split region keeps some of its outputs (column-parallel). The linear that leads out
keeps the matching inputs (row-parallel), and so gives a partial sum, which an all-reduce completes. The rest
of the plan is replicated on every rank.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from octavo.model.plan import Plan, ops
from octavo.model.plan.ops import Buffer, Op, Rows
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes


class _Rule(Enum):
    """How an op is split."""

    WEIGHTS = auto()  # `split` cuts its weights
    COLUMNS = auto()  # it works element by element or head by head, so it runs on the columns that it gets
    REPLICATED = auto()  # every rank runs the whole of it, and of the linears that lead in and out


# A model with any other op is refused.
_RULES: dict[type[Op], _Rule] = {
    ops.Embed: _Rule.WEIGHTS,
    ops.MappedEmbed: _Rule.WEIGHTS,
    ops.Linear: _Rule.WEIGHTS,
    ops.Experts: _Rule.WEIGHTS,
    ops.Norm: _Rule.COLUMNS,
    ops.Rotary: _Rule.COLUMNS,
    ops.Attention: _Rule.COLUMNS,
    ops.CausalConv: _Rule.COLUMNS,
    ops.Activation: _Rule.COLUMNS,
    ops.Scale: _Rule.COLUMNS,
    ops.ScaleByPosition: _Rule.COLUMNS,
    ops.SelectRows: _Rule.COLUMNS,
    ops.Add: _Rule.REPLICATED,
    ops.SliceColumns: _Rule.REPLICATED,
    ops.SharedAttention: _Rule.REPLICATED,
    ops.GatedDeltaRule: _Rule.REPLICATED,
    ops.MambaScan: _Rule.REPLICATED,
}
# So is one that uses any other option of an op, which may be a weight that would have to be cut.
OPTIONS: dict[type[Op], set[str]] = {
    ops.Attention: {"window", "cap", "causal", "kv_type", "sinks", "position_bias"},
    ops.Experts: {"selection_bias", "scales", "gate_bias", "up_bias", "down_bias"},
    ops.GatedDeltaRule: {"eps"},
    ops.MambaScan: {"min_step", "max_step"},
}


class _Region(NamedTuple):
    """Buffers whose columns are divided among the ranks together, in `units` that cannot be cut."""

    buffers: list[Buffer]
    units: int
    description: str  # of the units, for an error


def supports(op: Op) -> bool:
    return type(op) in _RULES


def max_ranks(plan: Plan) -> tuple[int, str]:
    """Returns the most ranks that the plan splits among, and what sets that limit."""
    return min(((region.units, region.description) for region in _regions(plan)), default=(1, "its layers"))


def split(plan: Plan, group: tuple[int, ...], tp_rank: int) -> tuple[Plan, range]:
    """Returns the plan of rank `group[tp_rank]`, and the tokens that it embeds."""
    columns = {
        buffer: _partition(buffer.width, region.units, len(group))[tp_rank]
        for region in _regions(plan)
        for buffer in region.buffers
    }
    local_buffers = {buffer: replace(buffer, width=len(span)) for buffer, span in columns.items()}
    vocabularies = _partition(plan.vocab_size, plan.vocab_size, len(group))
    vocabulary = vocabularies[tp_rank]
    local_tables: dict[Tensor, Tensor] = {}  # so that tied weights stay one tensor
    local_ops: list[Op] = []

    def vocab_parallel(table: Tensor) -> Tensor:
        return local_tables.setdefault(table, _with_zero_row(_outputs(table, vocabulary)))

    def add_with_all_reduce(op: Op) -> None:
        partial_sum = replace(op.out, name=f"part of {op.out.name}")
        local_ops.append(replace(op, out=partial_sum))
        local_ops.append(ops.AllReduce(op.out, partial_sum, group))

    for op in plan.ops:
        match op:
            case ops.Embed(index="tokens") | ops.MappedEmbed():
                add_with_all_reduce(replace(op, table=vocab_parallel(op.table)))
            case ops.Experts():
                span = _partition(op.ups[0].rows, _expert_units(op), len(group))[tp_rank]
                add_with_all_reduce(_split_experts(op, span))
            case ops.Linear() if op.x in columns:  # row-parallel
                weight = op.weight.slice_columns(columns[op.x])
                bias = op.bias if tp_rank == 0 else None  # the sum must have it once
                add_with_all_reduce(replace(op.with_buffers(local_buffers), weight=weight, bias=bias))
            case _ if op.out in columns:  # a column-parallel linear, or an op within its region
                slices = _cut_weights(op, columns[op.out])
                local_ops.append(op.with_buffers(local_buffers).with_weights(slices))
            case ops.Linear() if op.x is plan.hidden and plan.generates:  # the LM head
                assert op.bias is None and op.weight.rows == plan.vocab_size
                logits = replace(op.out, width=len(vocabulary) + 1)
                local_ops.append(replace(op, out=logits, weight=vocab_parallel(op.weight)))
                if tp_rank > 0:
                    local_ops.append(ops.Send(Buffer("sent", Rows.OUTPUTS, 1), logits, group[0]))
                    break
                local_ops.append(ops.Gather(op.out, logits, group, tuple(map(len, vocabularies))))
            case _:
                local_ops.append(op)
    return replace(plan, ops=tuple(local_ops)), vocabulary


def _regions(plan: Plan) -> Iterator[_Region]:
    """Finds each layer's attention or convolution, and its MLP. A classifier's head is too small to split."""
    producers = {op.out: op for op in plan.ops}
    row_parallel: set[Op] = set()
    shared = {name for op in plan.ops for name in op.shared_caches}  # their readers need every head

    def column_ops(buffer: Buffer) -> Iterator[Op]:
        """Walks back from the buffer through the ops that can run on some of their columns."""
        op = producers[buffer]
        if _RULES[type(op)] is _Rule.COLUMNS and buffer.name not in shared:
            yield op
            for each in op.inputs:
                yield from column_ops(each)

    def is_closed(linear: Op, inner: list[Op]) -> bool:
        """Whether only linears lead into these ops, and only `linear` leads out. If not, they stay whole."""
        buffers = {buffer for op in inner for buffer in (op.out, *op.inputs)}
        entries = {producers[buffer] for buffer in buffers} - set(inner)
        readers = {op for op in plan.ops if not buffers.isdisjoint(op.inputs)}
        are_linears = all(isinstance(op, ops.Linear) and op not in row_parallel for op in entries)
        return are_linears and readers == {linear, *inner}

    for op in plan.ops:
        if op.out is plan.hidden:
            return
        if isinstance(op, ops.Experts):
            description = f"its experts' columns, in blocks of {op.downs[0].type.name},"
            yield _Region([], _expert_units(op), description)
        elif isinstance(op, ops.Linear):
            inner = list(column_ops(op.x))
            is_layer = any(isinstance(each, ops.Attention | ops.Activation) for each in inner)
            if is_layer and is_closed(op, inner):
                row_parallel.add(op)
                yield _region_before(op, inner)


def _region_before(linear: ops.Linear, inner: list[Op]) -> _Region:
    """Describes the part of a layer that `linear` leads out of. `inner` are the ops within it."""
    buffers = [buffer for op in inner for buffer in (op.out, *op.inputs)]
    weight_type = linear.weight.type
    # A gate for each head has one column for it, and a norm needs each of its runs whole.
    runs = [op.x.width // op.size for op in inner if isinstance(op, ops.Norm)]
    units = math.gcd(linear.x.width // weight_type.block_size, *runs, *(each.width for each in buffers))
    attentions = [op for op in inner if isinstance(op, ops.Attention)]
    if not attentions:
        part = "convolution" if any(isinstance(op, ops.CausalConv) for op in inner) else "feed-forward"
        return _Region(buffers, units, f"this model's {part} columns, in blocks of {weight_type.name},")
    kv_heads = math.gcd(*(op.kv_heads for op in attentions))
    units = math.gcd(units, kv_heads)
    if any(count % kv_heads for count in runs):
        return _Region(buffers, units, "this model's heads, which are normalized together,")
    if units < kv_heads:
        return _Region(buffers, units, f"this model's KV heads, in whole blocks of {weight_type.name},")
    return _Region(buffers, units, "this model's KV heads")


def _cut_weights(op: Op, span: range) -> dict[Tensor, Tensor]:
    """Keeps those weights of an op within a region that go with these columns of its output."""
    if isinstance(op, ops.Attention):
        span = range(span.start // op.head_size, span.stop // op.head_size)
    elif isinstance(op, ops.Norm) and op.weight and op.weight.columns < op.x.width:
        return {}  # all the heads share them
    return {weight: _outputs(weight, span) for weight in op.weights}


def _expert_units(op: ops.Experts) -> int:
    return op.downs[0].columns // op.downs[0].type.block_size


def _split_experts(op: ops.Experts, span: range) -> ops.Experts:
    """Keeps these feed-forward columns of every expert."""
    return replace(
        op,
        gates=tuple(_outputs(gate, span) for gate in op.gates),
        ups=tuple(_outputs(up, span) for up in op.ups),
        downs=tuple(down.slice_columns(span) for down in op.downs),
        gate_bias=op.gate_bias.slice_columns(span) if op.gate_bias else None,
        up_bias=op.up_bias.slice_columns(span) if op.up_bias else None,
        down_bias=op.down_bias if span.start == 0 else None,  # the sum must have it once
    )


def _partition(width: int, units: int, ranks: int) -> list[range]:
    """Divides columns among ranks in whole units. Later ranks get any extra, since the first serves HTTP."""
    edges = (units * rank // ranks * (width // units) for rank in range(ranks + 1))
    return [range(start, stop) for start, stop in pairwise(edges)]


def _outputs(tensor: Tensor, span: range) -> Tensor:
    return tensor.select(np.arange(span.start, span.stop))


def _with_zero_row(table: Tensor) -> Tensor:
    """Appends a row of zeros. In every weight type, bytes that are all zero mean zeros."""

    def read(start: int, stop: int) -> Bytes:
        rows = np.zeros((stop - start, table.type.nbytes(table.columns)), np.uint8)
        if start < table.rows:
            rows[: table.rows - start] = table.read(start, min(stop, table.rows))
        return rows

    return replace(table, shape=(table.rows + 1, table.columns), read=read)
