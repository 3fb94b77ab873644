"""Leaves out work whose result nobody reads."""

from dataclasses import replace

from octavo.model.plan import Plan
from octavo.model.plan.ops import Attention, Buffer, Experts, Op, Rows, SelectRows


def select_rows_early(plan: Plan) -> Plan:
    """After the last op that needs every token, a row depends on no other. So only wanted rows go on."""
    last = max(number for number, op in enumerate(plan.ops) if isinstance(op, Attention | Experts))
    ops: list[Op] = list(plan.ops[: last + 1])
    moved: dict[Buffer, Buffer] = {}

    def narrowed(buffer: Buffer, *, is_input: bool) -> Buffer:
        if buffer.rows is Rows.TOKENS and buffer not in moved:
            moved[buffer] = Buffer(buffer.name, Rows.OUTPUTS, buffer.width)
            if is_input:
                ops.append(SelectRows(moved[buffer], buffer))
        return moved.get(buffer, buffer)

    for op in plan.ops[last + 1 :]:
        if isinstance(op, SelectRows):
            moved[op.out] = narrowed(op.x, is_input=True)
        else:
            buffers = {
                k: narrowed(v, is_input=k != "out") for k, v in vars(op).items() if isinstance(v, Buffer)
            }
            ops.append(replace(op, **buffers))  # type: ignore[arg-type]
    return Plan(tuple(ops), plan.context_length, moved.get(plan.hidden, plan.hidden))
