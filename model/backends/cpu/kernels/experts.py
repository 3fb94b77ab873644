"""The routing of a mixture of experts (MoE): sends each row to its experts, and brings their outputs back.

A route is one token for one of its experts. `matmul.expert_matmul` does the experts' own work.
"""

import math

from octavo.model.backends.cpu.kernels.kernel import F32Array, I32Array, I64Array, Kernel
from octavo.model.backends.cpu.kernels.matmul import JOB_TOKENS
from octavo.model.backends.cpu.llvm.emit import Pointer, Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32, I64
from octavo.model.plan.ops.experts import Router


def route(
    k: Kernel,
    topk_ids: I32Array,
    topk_weights: F32Array,
    router_logits: F32Array,
    selection_bias: F32Array | None,
    scales: F32Array | None,
    *,
    num_experts: int,
    router: Router,
) -> None:
    """Picks each token's top k experts, and weights them.

    Shapes: topk_ids and topk_weights [tokens, top_k]; router_logits [tokens, num_experts]; selection_bias
        and scales [num_experts].
    Job: one token.
    Loops: vectors of experts, for their probabilities and ranks; then the k choices, and vectors for each.

    Whatever the logits are, even NaN, the experts that it picks exist.
    """
    ids = topk_ids.row(k.job)
    weights = topk_weights.row(k.job)
    logits = router_logits.row(k.job)
    probs = _probabilities(k, logits, num_experts, router)

    # Logits rank as their probabilities do, and still tell apart those that round to 0 or 1.
    ranked = probs if selection_bias or router.groups_used < router.groups else logits
    ranks = k.scratch(F32, num_experts)  # becomes -inf for each expert that is taken
    for at, count in k.vectors(num_experts):
        rank = k.load(ranked + at, count)
        k.store(ranks + at, rank + k.load(selection_bias + at, count) if selection_bias else rank, count)
    if router.groups_used < router.groups:
        _close_groups(k, ranks, num_experts // router.groups, router)

    total = Variable(k.constant(F32, 0))
    with k.loop(0, router.used) as choice:
        expert, _ = _take_best(k, ranks, num_experts)
        (ids + choice).store(expert.to(I32))
        total.set(total.get() + probs[expert])
    with k.loop(0, router.used) as choice:
        weight = probs[ids[choice]]
        if router.normalized:
            weight /= total.get() + router.epsilon
        if scales:
            weight *= scales[ids[choice]]
        (weights + choice).store(weight * router.factor)


def _probabilities(k: Kernel, logits: Pointer, num_experts: int, router: Router) -> Pointer:
    """Returns the sigmoids or the softmax of the logits, on the stack."""
    probs = k.scratch(F32, num_experts)
    if router.scoring == "sigmoid":
        for at, count in k.vectors(num_experts):
            k.store(probs + at, k.floats(1) / (k.exp(k.load(logits + at, count) * -1.0) + 1.0), count)
        return probs

    max_logit = _max(k, logits, num_experts)
    sums = Variable(k.floats(0))
    for at, count in k.vectors(num_experts):
        power = k.exp(_load_ranks(k, logits + at, count) - max_logit)
        k.store(probs + at, power, count)
        sums.set(sums.get() + power)
    total = sums.get().sum()
    for at, count in k.vectors(num_experts):
        k.store(probs + at, k.load(probs + at, count) / total, count)
    return probs


def _close_groups(k: Kernel, ranks: Pointer, group_size: int, router: Router) -> None:
    """Sets the ranks to -inf in all but the groups whose two best experts sum highest."""
    totals = k.scratch(F32, router.groups)
    with k.loop(0, router.groups) as group:
        members = ranks + group * group_size
        best, rank = _take_best(k, members, group_size)
        (totals + group).store((rank + _max(k, members, group_size)).lane())
        (members + best).store(rank.lane())
    with k.loop(0, router.groups_used):
        _take_best(k, totals, router.groups)
    with k.loop(0, router.groups) as group, k.if_(totals[group] > -math.inf):
        for at, count in k.vectors(group_size):
            k.store(ranks + group * group_size + at, k.floats(-math.inf), count)


def _take_best(k: Kernel, ranks: Pointer, length: int) -> tuple[Value, Value]:
    """Sets the first of the highest ranks to -inf. Returns its index, and that rank in each lane."""
    highest = _max(k, ranks, length)
    first = Variable(k.arange(k.index(0)).like(length - 1))  # an index that exists, even if all are NaN
    for at, count in k.vectors(length):
        is_highest = _load_ranks(k, ranks + at, count).equals(highest)
        first.set(first.get().min(k.arange(at).where(is_highest, length)))
    index = first.get().reduce_lanes(Value.min).lane().to(I64)
    (ranks + index).store(k.constant(F32, -math.inf))
    return index, highest


def _max(k: Kernel, values: Pointer, length: int) -> Value:
    """Returns the highest value that is not NaN, in every lane."""
    highest = Variable(k.floats(-math.inf))
    for at, count in k.vectors(length):
        highest.set(highest.get().max(_load_ranks(k, values + at, count)))
    return highest.get().reduce_lanes(Value.max)


def _load_ranks(k: Kernel, source: Pointer, count: int) -> Value:
    """Reads exactly `count` floats. The other lanes are -inf."""
    return source.load(count).shuffle([min(lane, count) for lane in range(k.lanes)], -math.inf)


def sort(
    k: Kernel,
    sorted_rows: I32Array,
    topk_ids: I32Array,
    source_rows: I32Array,
    tasks: I32Array,
    num_tokens: I64Array,
    num_routes: I64Array,
    num_tasks: I64Array,
    *,
    num_experts: int,
    top_k: int,
) -> None:
    """Sorts the routes by expert with a counting sort, and cuts them into the tasks of `expert_matmul`.

    Shapes: it reads topk_ids [tokens, top_k] and num_tokens [1]. It writes sorted_rows [tokens, top_k],
        where each route went; source_rows [routes], the token that each came from; tasks [tasks, 3];
        and num_routes and num_tasks [1].
    Job: there is only one.
    Loops: tokens and choices, to count; experts and their tasks; tokens and choices, to place.
    """
    cursors = k.scratch(I64, num_experts)  # first a count of each expert's routes, then its next free row
    with k.loop(0, num_experts) as expert:
        (cursors + expert).store(k.index(0))
    with k.loop(0, num_tokens[0]) as token, k.loop(0, top_k) as choice:
        cursor = cursors + topk_ids.row(token)[choice]
        cursor.store(cursor[0] + 1)

    start = Variable(k.index(0))
    task = Variable(k.index(0))
    with k.loop(0, num_experts) as expert:
        end = start.get() + cursors[expert]
        (cursors + expert).store(start.get())
        with k.loop(start.get(), end, JOB_TOKENS) as first:
            for word, value in enumerate((expert, first, end.min(first + JOB_TOKENS))):
                (tasks.row(task.get()) + word).store(value.to(I32))
            task.set(task.get() + 1)
        start.set(end)
    num_routes.store(start.get())
    num_tasks.store(task.get())

    with k.loop(0, num_tokens[0]) as token, k.loop(0, top_k) as choice:
        cursor = cursors + topk_ids.row(token)[choice]
        (sorted_rows.row(token) + choice).store(cursor[0].to(I32))
        (source_rows + cursor[0]).store(token.to(I32))
        cursor.store(cursor[0] + 1)


def clamped_swiglu(
    k: Kernel, out: F32Array, gate: F32Array, up: F32Array, *, width: int, alpha: float, limit: float
) -> None:
    """Computes out = (u + 1) * g * sigmoid(alpha * g), with the gate and up clamped as g and u.

    Shapes: out, gate and up [routes, width].
    Job: one route.
    Loops: vectors.
    """
    for at, count in k.vectors(width):
        g = k.load(gate.row(k.job) + at, count).min(limit)
        u = k.load(up.row(k.job) + at, count).min(limit).max(-limit)
        k.store(out.row(k.job) + at, (u + 1.0) * g / (k.exp(g * -alpha) + 1.0), count)


def combine(
    k: Kernel,
    out: F32Array,
    expert_outputs: F32Array,
    topk_weights: F32Array,
    sorted_rows: I32Array,
    *,
    width: int,
    top_k: int,
) -> None:
    """Computes the weighted sum of each token's experts' outputs.

    Shapes: out [tokens, width]; expert_outputs [routes, width]; topk_weights and sorted_rows [tokens, top_k].
    Job: one token.
    Loops: vectors, then the k choices in the token's own ranking, which no other token can change.
    """
    for at, count in k.vectors(width):
        total = Variable(k.floats(0))
        with k.loop(0, top_k) as choice:
            output = k.load(expert_outputs.row(sorted_rows.row(k.job)[choice]) + at, count)
            weight = (topk_weights.row(k.job) + choice).broadcast(k.lanes)
            total.set(k.multiply_add(output, weight, total.get()))
        k.store(out.row(k.job) + at, total.get(), count)
