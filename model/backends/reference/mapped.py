"""What the look-up in a mapped table computes."""

from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import ops
from octavo.model.plan.ops import Op
from octavo.model.weights.types import Floats


def mapped_embed(op: ops.MappedEmbed, step: Step) -> Floats:
    rows = step.gatherers[op.table](op.indices(step.batch))
    return op.table.type.decode(rows).reshape(len(rows), op.table.columns)


FORWARD: dict[type[Op], Forward] = {ops.MappedEmbed: mapped_embed}
