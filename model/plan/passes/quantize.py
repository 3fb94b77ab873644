"""Chooses each weight's type. The conversion itself happens as a back end reads the weight."""

from collections import Counter

from octavo.model.plan import Plan
from octavo.model.plan.ops import Embed, Experts, Linear
from octavo.model.weights.types import F16, Q8_0, WeightType


def quantize(plan: Plan, kind: WeightType) -> Plan:
    """Stores the matrices as `kind` where they can bear it. No weight ever grows."""
    linears = [op for op in plan.ops if isinstance(op, Linear)]
    targets = dict.fromkeys((op.weight for op in linears), kind)
    for op in plan.ops:
        if isinstance(op, Experts):
            targets |= dict.fromkeys((*op.gates, *op.ups, *op.downs), kind)
    # Nothing follows the head to average its errors out, and an embedding is read one row at a time.
    targets |= {op.table: Q8_0 for op in plan.ops if isinstance(op, Embed) and op.index == "tokens"}
    targets |= {op.weight: Q8_0 for op in linears if op.x is plan.hidden}
    targets |= {op.weight: F16 for op in linears if op.sensitive}
    converted = {
        tensor: tensor.converted(target)
        for tensor, target in targets.items()
        if tensor.columns % target.block_size == 0 and target.bits_per_weight < tensor.type.bits_per_weight
    }
    return plan.with_tensors(converted)


def weight_types(plan: Plan) -> list[str]:
    """The names of the matrices' types, the one with the most weights first."""
    counts: Counter[str] = Counter()
    for tensor in plan.tensors():
        if len(tensor.shape) > 1:
            counts[tensor.type.name] += tensor.rows * tensor.columns
    return [name for name, _ in counts.most_common()]
