"""Lowers a plan to a program: chooses the kernels for each op, and gives them their arguments."""

from collections.abc import Hashable
from itertools import groupby
from typing import cast

from octavo.model.backends.cpu.lowering import attention, experts, mamba, mapped, recurrent, rowwise, vision
from octavo.model.backends.cpu.lowering.builder import ProgramBuilder
from octavo.model.backends.cpu.lowering.collectives import Collectives
from octavo.model.backends.cpu.lowering.linear import lower_linears, with_int16_weights
from octavo.model.backends.cpu.runtime.program import Program
from octavo.model.backends.link import Link
from octavo.model.plan import Plan, ops
from octavo.model.plan.ops import Op, unsupported_op

# A linear is lowered with its neighbours, and a collective op with the link to the other ranks.
_LOWERINGS = (
    rowwise.LOWERINGS
    | attention.LOWERINGS
    | experts.LOWERINGS
    | recurrent.LOWERINGS
    | mamba.LOWERINGS
    | mapped.LOWERINGS
    | vision.LOWERINGS
)


def lower(plan: Plan, builder: ProgramBuilder, link: Link | None) -> Program:
    """Builds the program for a plan. An op that has no kernel here is refused by name."""
    if plan.allows_int16 and builder.weights.isa.add_int16_products:
        plan = with_int16_weights(plan)
    collectives = Collectives(builder, link) if link else None
    for _, neighbours in groupby(plan.ops, _fusion_key):
        group = list(neighbours)
        match op := group[0]:
            case ops.Linear():
                lower_linears(builder, cast(list[ops.Linear], group))
            case ops.AllReduce() | ops.Send() | ops.Receive() | ops.Gather():
                assert collectives is not None
                collectives.lower(op)
            case _ if type(op) in _LOWERINGS:
                _LOWERINGS[type(op)](builder, op)
            case _:
                raise unsupported_op("--backend cpu", op)
    return builder.program


def _fusion_key(op: Op) -> Hashable:
    """Returns a key that only linears with one input and one weight type have in common."""
    return (op.x, op.weight.type) if isinstance(op, ops.Linear) else op.out
