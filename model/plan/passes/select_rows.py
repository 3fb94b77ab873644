"""Drops the rows whose logits nobody wants, as early in the plan as that is safe."""

from dataclasses import replace

from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer, Op, Rows, SelectRows


def select_rows_early(plan: Plan) -> Plan:
    """Moves the selection of rows up to just after the last op that needs every token.

    In a transformer, most of a prompt's tokens then skip the last layer's output projection and MLP.
    They also skip all of any last layers that only read the caches of earlier ones, as Gemma 4's do.
    """
    tail_start = 1 + max(index for index, op in enumerate(plan.ops) if _needs_every_token(op))
    ops = list(plan.ops[:tail_start])
    selected: dict[Buffer, Buffer] = {}  # from a buffer to the one that has only its wanted rows

    for op in plan.ops[tail_start:]:
        for buffer in op.inputs:
            if buffer.rows is Rows.TOKENS and buffer not in selected:
                selected[buffer] = replace(buffer, rows=Rows.OUTPUTS)
                ops.append(SelectRows(selected[buffer], buffer))
        if isinstance(op, SelectRows):
            selected[op.out] = selected[op.x]
            continue
        if op.out.rows is Rows.TOKENS:
            selected[op.out] = replace(op.out, rows=Rows.OUTPUTS)
        ops.append(op.with_buffers(selected))
    return replace(plan, ops=tuple(ops), hidden=selected.get(plan.hidden, plan.hidden))


def _needs_every_token(op: Op) -> bool:
    """Whether the op must run on all rows. One with a cache must, or later steps would find gaps in it."""
    return bool(op.caches) or not op.rows_independent
