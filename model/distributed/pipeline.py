"""Splits a plan by layers. The stages form a ring, so the first has both the embedding and the head.

Tied weights then exist once, and what comes back over the network is hidden states, far smaller than logits.
"""

from dataclasses import replace
from itertools import accumulate, pairwise

from octavo.model.plan import Plan
from octavo.model.plan.ops import Attention, Buffer, Op, Receive, Rows, Send, inputs_of


def first_layers(plan: Plan, stages: int) -> list[int]:
    """Of each stage, so that they hold about as many bytes."""
    if stages == 1:
        return [0]
    layers = [_bytes(plan, start, stop) for start, stop in pairwise(_cuts(plan))]
    total = _bytes(plan, 0, len(plan.ops))
    layers[0] += total - sum(layers)  # the head
    before, firsts = [0, *accumulate(layers)], [0]
    for stage in range(1, stages):
        choices = range(firsts[-1] + 1, len(layers) - (stages - stage) + 1)
        share = before[firsts[-1]] + (total - before[firsts[-1]]) / (stages - stage + 1)
        firsts.append(min((abs(before[layer] - share), layer) for layer in choices)[1])
    return firsts


def stage(plan: Plan, firsts: list[int], ring: tuple[int, ...], number: int) -> Plan:
    cuts = _cuts(plan)
    start, stop = (cuts[layer] for layer in [*firsts, -1][number : number + 2])

    def received(cut: int) -> Op:
        return Receive(plan.ops[cut - 1].out, ring[number - 1])

    sent = Send(Buffer("sent", Rows.OUTPUTS, 1), plan.ops[stop - 1].out, ring[(number + 1) % len(ring)])
    if number == 0:
        return replace(plan, ops=(*plan.ops[:stop], sent, received(cuts[-1]), *plan.ops[cuts[-1] :]))
    return replace(plan, ops=(received(start), *plan.ops[start:stop], sent), hidden=sent.out)


def _cuts(plan: Plan) -> list[int]:
    """The op with which each layer starts, and then the head.

    A layer starts at the last place before its attention where later ops need only the newest buffer.
    """
    last_read = {buffer: number for number, op in enumerate(plan.ops) for buffer in inputs_of(op)}
    cuts: list[int] = []
    narrowest = reach = 0
    for number, op in enumerate(plan.ops):
        if isinstance(op, Attention):
            assert not cuts or narrowest > cuts[-1]
            cuts.append(narrowest if cuts else 0)
        if reach <= number:
            narrowest = number + 1
        reach = max(reach, last_read.get(op.out, 0))
        if op.out is plan.hidden:
            break
    return [*cuts, narrowest]


def _bytes(plan: Plan, start: int, stop: int) -> int:
    return sum(tensor.nbytes for tensor in replace(plan, ops=plan.ops[start:stop]).tensors())
