"""Pipeline parallelism: splits a plan by layers.

The stages form a ring, so the first has both the embedding and the head. Tied weights then exist once, and
what comes back over the network is hidden states, which are far smaller than logits.
"""

from dataclasses import replace
from itertools import accumulate, pairwise

from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer, Op, Receive, Rows, Send


def supports(op: Op) -> bool:
    """Whether a stage can hold the op. It may not read another op's cache, which may be on another stage."""
    return not op.shared_caches


def max_ranks(plan: Plan) -> tuple[int, str]:
    """Returns the most stages that the plan splits into, and what sets that limit."""
    layers = len(_layer_boundaries(plan)) - 1
    if layers < len(plan.attentions()):
        return layers, "its layers, which need more than the previous layer's output,"
    return layers, "its layers"


def partition_layers(plan: Plan, stages: int) -> list[int]:
    """Chooses the first layer of each stage, so that the stages hold about equal bytes of weights."""
    layer_bytes = [_weight_bytes(plan, start, stop) for start, stop in pairwise(_layer_boundaries(plan))]
    total = _weight_bytes(plan, 0, len(plan.ops))
    layer_bytes[0] += total - sum(layer_bytes)  # the head is on the first stage
    bytes_before = [0, *accumulate(layer_bytes)]
    first_layers = [0]
    for stage in range(1, stages):
        previous = first_layers[-1]
        stages_left = stages - stage
        candidates = range(previous + 1, len(layer_bytes) - stages_left + 1)  # each stage gets a layer
        target = bytes_before[previous] + (total - bytes_before[previous]) / (stages_left + 1)
        first_layers.append(min((abs(bytes_before[layer] - target), layer) for layer in candidates)[1])
    return first_layers


def stage_plan(plan: Plan, first_layers: list[int], ring: tuple[int, ...], stage: int) -> Plan:
    """Returns the plan of one stage. `ring` has the rank of each stage."""
    boundaries = _layer_boundaries(plan)
    head_start = boundaries[-1]
    stage_starts = [boundaries[layer] for layer in first_layers]
    start, stop = [*stage_starts, head_start][stage : stage + 2]

    def receive(boundary: int) -> Op:
        return Receive(plan.ops[boundary - 1].out, ring[stage - 1])

    send = Send(Buffer("sent", Rows.OUTPUTS, 1), plan.ops[stop - 1].out, ring[(stage + 1) % len(ring)])
    if stage == 0:
        return replace(plan, ops=(*plan.ops[:stop], send, receive(head_start), *plan.ops[head_start:]))
    return replace(plan, ops=(receive(start), *plan.ops[start:stop], send), hidden=send.out)


def _layer_boundaries(plan: Plan) -> list[int]:
    """Lists the index of the op with which each layer starts, and then that of the head.

    A plan can be cut where later ops need only the newest buffer, since that is all that a stage sends on.
    A layer starts at the last such cut before an op with a cache. Ops with no cut between them share a layer.
    """
    last_read = {buffer: index for index, op in enumerate(plan.ops) for buffer in op.inputs}
    starts: list[int] = []
    latest_cut = 0
    live_until = 0  # the last op that reads the output of any op before this one
    for index, op in enumerate(plan.ops):
        if op.caches and latest_cut not in starts:
            starts.append(latest_cut)
        if live_until <= index:
            latest_cut = index + 1
        live_until = max(live_until, last_read.get(op.out, 0))
        if op.out is plan.hidden:
            break
    return [0, *starts[1:], latest_cut]  # the first layer also has the embedding


def _weight_bytes(plan: Plan, start: int, stop: int) -> int:
    return sum(tensor.nbytes for tensor in replace(plan, ops=plan.ops[start:stop]).resident_tensors())
