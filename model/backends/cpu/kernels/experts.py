"""The routing of a mixture of experts (MoE): sends each row to its experts, and brings their outputs back.

A route is one token for one of its experts. `matmul.expert_matmul` does the experts' own work.
"""

import math

from octavo.model.backends.cpu.kernels.kernel import F32Array, I32Array, I64Array, Kernel
from octavo.model.backends.cpu.kernels.matmul import JOB_TOKENS
from octavo.model.backends.cpu.llvm.emit import Value, Variable
from octavo.model.backends.cpu.llvm.ir import F32, I32, I64


def route(
    k: Kernel,
    topk_ids: I32Array,
    topk_weights: F32Array,
    router_logits: F32Array,
    *,
    num_experts: int,
    top_k: int,
    renormalize: bool,
) -> None:
    """Picks each token's top k experts, and weights them by a softmax: over those if `renormalize`, else all.

    Shapes: topk_ids and topk_weights [tokens, top_k]; router_logits [tokens, num_experts].
    Job: one token.
    Loops: the k choices, and the experts for each; then a pass for the denominator and one for the weights.

    Whatever the logits are, even NaN, the experts that it picks exist.
    """
    ids = topk_ids.row(k.job)
    weights = topk_weights.row(k.job)
    logits = router_logits.row(k.job)
    remaining = k.scratch(F32, num_experts)  # the logits, with -inf for each expert that is taken
    with k.loop(0, num_experts) as expert:
        (remaining + expert).store(logits[expert])
    with k.loop(0, top_k) as choice:
        best = Variable(k.index(0))
        with k.loop(1, num_experts) as expert:
            best.set(expert.where(remaining[expert] > remaining[best.get()], best.get()))
        (ids + choice).store(best.get().to(I32))
        (remaining + best.get()).store(k.constant(F32, -math.inf))

    max_logit = (logits + ids[0]).broadcast(k.lanes)

    def exp_logit(expert: Value) -> Value:
        return k.exp((logits + expert).broadcast(k.lanes) - max_logit)

    total = Variable(k.floats(0))
    with k.loop(0, top_k if renormalize else num_experts) as i:
        total.set(total.get() + exp_logit(ids[i] if renormalize else i))
    with k.loop(0, top_k) as choice:
        (weights + choice).store((exp_logit(ids[choice]) / total.get()).lane())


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
