"""What a mixture of experts computes."""

import numpy as np

from octavo.model.backends.reference.rowwise import activate
from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import ops
from octavo.model.plan.ops import Op
from octavo.model.weights.types import Floats


def experts(op: ops.Experts, step: Step) -> Floats:
    scores = step[op.scores]
    topk_ids = np.argsort(-scores, axis=1, kind="stable")[:, : op.used]
    probs = np.exp(scores - scores.max(axis=1, keepdims=True))
    topk_weights = np.take_along_axis(probs, topk_ids, axis=1)
    topk_weights /= (topk_weights if op.normalized else probs).sum(axis=1, keepdims=True)

    x = step[op.x]
    out = np.zeros_like(x)
    for expert in np.unique(topk_ids):
        rows, slots = np.nonzero(topk_ids == expert)
        gate = x[rows] @ step[op.gates[expert]].T
        up = x[rows] @ step[op.ups[expert]].T
        down = (activate(op.function, gate) * up) @ step[op.downs[expert]].T
        out[rows] += topk_weights[rows, slots, None] * down
    return out


FORWARD: dict[type[Op], Forward] = {
    ops.Experts: experts,
}
