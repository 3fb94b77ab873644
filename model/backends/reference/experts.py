"""What a mixture of experts computes."""

import numpy as np
from numpy.typing import NDArray

from octavo.model.backends.reference.rowwise import activate
from octavo.model.backends.reference.step import Forward, Step
from octavo.model.plan import ops
from octavo.model.plan.ops import Op
from octavo.model.plan.ops.experts import ClampedSwiGlu, Router
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Floats


def experts(op: ops.Experts, step: Step) -> Floats:
    topk_ids, topk_weights = _route(op, step)
    x = step[op.x]
    out = np.zeros_like(x)
    for expert in np.unique(topk_ids):
        rows, slots = np.nonzero(topk_ids == expert)
        out[rows] += topk_weights[rows, slots, None] * _feed_forward(op, step, expert, x[rows])
    return out


def _route(op: ops.Experts, step: Step) -> tuple[NDArray[np.intp], Floats]:
    """Returns each token's experts and their weights, both [tokens, used]."""
    router = op.router
    logits = step[op.scores]
    if router.scoring == "softmax":
        probs = np.exp(logits - logits.max(axis=1, keepdims=True))
        probs /= probs.sum(axis=1, keepdims=True)
    else:
        probs = 1 / (1 + np.exp(-logits))

    ranks = probs if op.selection_bias is None else probs + step[op.selection_bias]
    topk_ids = _highest_first(_in_best_groups(ranks, router))[:, : router.used]
    topk_weights = np.take_along_axis(probs, topk_ids, axis=1)
    if router.normalized:
        topk_weights /= topk_weights.sum(axis=1, keepdims=True) + router.epsilon
    if op.scales is not None:
        topk_weights *= step[op.scales][topk_ids]
    return topk_ids, topk_weights * router.factor


def _in_best_groups(ranks: Floats, router: Router) -> Floats:
    """Sets the ranks to -inf in all but the groups whose two best experts sum highest."""
    grouped = ranks.reshape(len(ranks), router.groups, ranks.shape[1] // router.groups).copy()
    totals = np.sort(grouped, axis=2)[:, :, -2:].sum(axis=2)
    closed = _highest_first(totals)[:, router.groups_used :]
    np.put_along_axis(grouped, closed[:, :, None], -np.inf, axis=1)
    return grouped.reshape(ranks.shape)


def _highest_first(values: Floats) -> NDArray[np.intp]:
    return np.argsort(-values, axis=1, kind="stable")


def _feed_forward(op: ops.Experts, step: Step, expert: int, x: Floats) -> Floats:
    def project(x: Floats, weights: tuple[Tensor, ...], bias: Tensor | None) -> Floats:
        out = x @ step[weights[expert]].T
        return out if bias is None else out + step[bias][expert]

    up = project(x, op.ups, op.up_bias)
    if isinstance(op.function, ClampedSwiGlu):
        alpha, limit = op.function
        gate = np.minimum(project(x, op.gates, op.gate_bias), limit)
        activated = (np.clip(up, -limit, limit) + 1) * gate / (1 + np.exp(-alpha * gate))
    elif op.gates:
        activated = activate(op.function, project(x, op.gates, op.gate_bias)) * up
    else:
        activated = activate(op.function, up)
    return project(activated, op.downs, op.down_bias)


FORWARD: dict[type[Op], Forward] = {
    ops.Experts: experts,
}
