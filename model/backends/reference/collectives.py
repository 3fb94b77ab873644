"""What the ops that pass rows between ranks do."""

from functools import reduce

import numpy as np

from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import ops
from octavo.model.plan.ops import Op, Rows
from octavo.model.weights.types import Floats


def communicate(op: ops.Collective, step: Step) -> Floats:
    link = step.link
    assert link is not None
    rows = len(step.batch.tokens if op.out.rows is Rows.TOKENS else step.batch.output_rows)
    if isinstance(op, ops.Receive):
        out = np.empty((rows, op.out.width), np.float32)
        link.transfer({}, {op.rank: out})
        return out
    x = np.ascontiguousarray(step[op.x])
    match op:
        case ops.Send():
            link.transfer({op.rank: x}, {})
            return np.zeros((rows, op.out.width), np.float32)
        case ops.AllReduce():
            received = {rank: np.empty_like(x) for rank in op.ranks if rank != link.rank}
            link.transfer(dict.fromkeys(received, x), received)
            return reduce(np.add, (received.get(rank, x) for rank in op.ranks))
        case ops.Gather():
            parts = [np.empty((rows, width + 1), np.float32) for width in op.widths[1:]]
            link.transfer({}, dict(zip(op.ranks[1:], parts, strict=True)))
            return np.hstack([part[:, :-1] for part in (x, *parts)])


FORWARD: dict[type[Op], Forward] = {
    ops.AllReduce: communicate,
    ops.Send: communicate,
    ops.Receive: communicate,
    ops.Gather: communicate,
}
