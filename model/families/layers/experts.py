"""The layer with a mixture of experts. What it includes beside them follows from which tensors exist."""

from dataclasses import replace

from octavo.model.errors import ModelError
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Buffer, Nonlinearity
from octavo.model.plan.ops.experts import ClampedSwiGlu, Router, Scoring
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

__all__ = ["Router", "mixture_of_experts", "read_router", "shared_expert"]

_MAX_EXPERTS = 4096  # the router keeps its scores on a thread's stack


def read_router(config: Config, scoring: Scoring = "softmax", epsilon: float = 0.0) -> Router:
    """Reads a router that may have groups and a factor. The two arguments are the family's own."""
    groups = config.optional_size("n_group") or 1
    return Router(
        used=config.size("num_experts_per_tok"),
        normalized=config.flag("norm_topk_prob", True),
        scoring=scoring,
        epsilon=epsilon,
        factor=config.optional_number("routed_scaling_factor") or 1.0,
        groups=groups,
        groups_used=config.optional_size("topk_group") or groups,
    )


def mixture_of_experts(
    ops: PlanBuilder,
    checkpoint: Checkpoint,
    x: Buffer,
    layer: int,
    function: Nonlinearity | ClampedSwiGlu,
    *,
    router: Router | None = None,
    router_input: Buffer | None = None,
    gated: bool = True,
) -> Buffer:
    """Applies the experts that a layer's router chooses, and adds its shared expert if it has one.

    The router reads `router_input`, or else `x`. If the layer has a latent, the routed experts work in that.
    The default router is a plain softmax. Like transformers, it ignores the settings of other routers.
    """
    name = f"blk.{layer}.ffn"
    config = checkpoint.config.for_layer(layer)
    count = config.size("num_experts")
    router = router or Router(config.size("num_experts_per_tok"), config.flag("norm_topk_prob", True))
    if count > _MAX_EXPERTS or not router.fits(count):
        groups = f", from {router.groups_used} of {router.groups} groups" if router.groups > 1 else ""
        cause = f"unsupported: {router.used} of {count} experts for each token{groups}"
        raise ModelError(config.source, cause)

    # A small error in the scores can choose another expert.
    scores = _linear(ops, checkpoint, router_input or x, f"{name}_gate_inp", count, sensitive=True)
    has_latent = f"{name}_latent_down.weight" in checkpoint
    routed = _linear(ops, checkpoint, x, f"{name}_latent_down") if has_latent else x
    size = config.size("moe_intermediate_size", config.size("intermediate_size", 4 * x.width))
    gates = _matrices(checkpoint, f"{name}_gate", count, size, routed.width) if gated else ()
    ups = _matrices(checkpoint, f"{name}_up", count, size, routed.width)
    downs = _matrices(checkpoint, f"{name}_down", count, routed.width, size)
    out = ops.experts(
        routed,
        scores,
        [gates, ups, downs],
        function,
        router,
        selection_bias=checkpoint.optional(f"blk.{layer}.exp_probs_b.bias", count),
        scales=checkpoint.optional(f"{name}_down_exps.scale", count),
        gate_bias=checkpoint.optional(f"{name}_gate_exps.bias", count, size) if gated else None,
        up_bias=checkpoint.optional(f"{name}_up_exps.bias", count, size),
        down_bias=checkpoint.optional(f"{name}_down_exps.bias", count, routed.width),
    )
    if has_latent:
        out = _linear(ops, checkpoint, out, f"{name}_latent_up", x.width)
    if f"{name}_up_shexp.weight" in checkpoint and not isinstance(function, ClampedSwiGlu):
        out = ops.add(out, shared_expert(ops, checkpoint, x, layer, function, gated=gated))
    return out


def shared_expert(
    ops: PlanBuilder,
    checkpoint: Checkpoint,
    x: Buffer,
    layer: int,
    function: Nonlinearity,
    *,
    gated: bool = True,
) -> Buffer:
    """Applies the MLP that every token goes through, times its sigmoid gate if it has one."""
    name = f"blk.{layer}.ffn"
    up = _linear(ops, checkpoint, x, f"{name}_up_shexp")
    inputs = [_linear(ops, checkpoint, x, f"{name}_gate_shexp", up.width), up] if gated else [up]
    gate = None
    if stored := checkpoint.tensors.get(f"{name}_gate_inp_shexp.weight"):
        shape = (x.width,) if len(stored.shape) == 1 else (1, x.width)  # GGUF drops an axis of one
        weight = checkpoint.tensor(f"{name}_gate_inp_shexp.weight", *shape)
        gate = ops.linear(x, replace(weight, shape=(1, x.width)), sensitive=True)
    out = _linear(ops, checkpoint, ops.activation(function, *inputs), f"{name}_down_shexp", x.width)
    return ops.activation("sigmoid", gate, out) if gate else out


def _linear(
    ops: PlanBuilder,
    checkpoint: Checkpoint,
    x: Buffer,
    name: str,
    outputs: int | None = None,
    *,
    sensitive: bool = False,
) -> Buffer:
    """Applies a projection. Without `outputs`, it has as many as its weight has rows."""
    checkpoint.require(f"{name}.weight")
    outputs = outputs or checkpoint.tensors[f"{name}.weight"].rows
    weight = checkpoint.tensor(f"{name}.weight", outputs, x.width)
    return ops.linear(x, weight, checkpoint.optional(f"{name}.bias", outputs), sensitive=sensitive)


def _matrices(checkpoint: Checkpoint, name: str, count: int, *shape: int) -> tuple[Tensor, ...]:
    """Gives one projection's matrix for each expert."""
    matrices = tuple(checkpoint.tensor(f"{name}.{expert}.weight", *shape) for expert in range(count))
    if any(matrix.type != matrices[0].type for matrix in matrices):
        raise ModelError(checkpoint.source, f"unsupported: the experts of {name} differ in weight type")
    return matrices
