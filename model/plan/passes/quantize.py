"""Chooses each weight's type. The conversion itself happens as a back end reads the weight."""

from collections import Counter
from collections.abc import Iterable

from octavo.model.plan import Plan
from octavo.model.plan.ops import Op, WeightUse
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F16, Q8_0, WeightType


def quantize(plan: Plan, weight_type: WeightType) -> Plan:
    """Stores the matrices as `weight_type`, except those that need more bits. No weight ever grows."""
    head = [op for op in plan.ops if plan.hidden in op.inputs]
    # Where a weight has two uses, the later line wins.
    targets = dict.fromkeys(_weights(plan.ops, WeightUse.MATMUL), weight_type)
    # An embedding is read one row at a time, and nothing follows the head to average its errors out.
    targets |= dict.fromkeys(_weights(plan.ops, WeightUse.TOKEN_EMBEDDING), Q8_0)
    targets |= dict.fromkeys(_weights(head, WeightUse.MATMUL), Q8_0)
    targets |= dict.fromkeys(_weights(plan.ops, WeightUse.SENSITIVE_MATMUL), F16)
    converted = {
        tensor: tensor.converted(target)
        for tensor, target in targets.items()
        if tensor.columns % target.block_size == 0 and target.bits_per_weight < tensor.type.bits_per_weight
    }
    return plan.with_tensors(converted)


def weight_types(plan: Plan) -> list[str]:
    """Names the types of the plan's matrices, the one with the most weights first."""
    counts: Counter[str] = Counter()
    for tensor in plan.resident_tensors():
        if len(tensor.shape) > 1:
            counts[tensor.type.name] += tensor.rows * tensor.columns
    return [name for name, _ in counts.most_common()]


def _weights(ops: Iterable[Op], use: WeightUse) -> list[Tensor]:
    return [weight for op in ops for weight in op.weights_for(use)]
