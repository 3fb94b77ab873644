"""The layer with a mixture of experts."""

from octavo.model.errors import ModelError
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Buffer, Nonlinearity
from octavo.model.weights.checkpoint import Checkpoint

_MAX_EXPERTS = 4096  # the router keeps its scores on a thread's stack


def mixture_of_experts(
    ops: PlanBuilder, checkpoint: Checkpoint, x: Buffer, layer: int, function: Nonlinearity
) -> Buffer:
    """Applies a layer's router, and the experts that it chooses."""
    name = f"blk.{layer}.ffn"
    config = checkpoint.config.for_layer(layer)
    intermediate_size = config.size("moe_intermediate_size", config.size("intermediate_size", 4 * x.width))
    count = config.size("num_experts")
    top_k = config.size("num_experts_per_tok")
    if not top_k <= count <= _MAX_EXPERTS:
        raise ModelError(config.source, f"unsupported: {top_k} of {count} experts for each token")
    shape = (intermediate_size, x.width)
    weights = [
        tuple(checkpoint.tensor(f"{name}_{part}.{expert}.weight", *sizes) for expert in range(count))
        for part, sizes in (("gate", shape), ("up", shape), ("down", shape[::-1]))
    ]
    if any(tensor.type != each[0].type for each in weights for tensor in each):
        raise ModelError(checkpoint.source, f"unsupported: the experts of {name} differ in weight type")
    router = checkpoint.tensor(f"{name}_gate_inp.weight", count, x.width)
    scores = ops.linear(x, router, sensitive=True)  # a small error can choose another expert
    normalized = config.flag("norm_topk_prob", True)
    return ops.experts(x, scores, weights, function, top_k, normalized=normalized)
