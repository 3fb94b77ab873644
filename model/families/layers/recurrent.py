"""The layers that keep a recurrent state."""

from octavo.model.errors import ModelError
from octavo.model.plan.builder import PlanBuilder
from octavo.model.plan.ops import Buffer, CausalConv
from octavo.model.weights.checkpoint import Checkpoint

_MAX_TAPS = 64  # the kernel's loop over them is unrolled


def causal_conv(
    ops: PlanBuilder, checkpoint: Checkpoint, x: Buffer, name: str, taps: int, *, silu: bool
) -> Buffer:
    """Applies a depthwise convolution over the latest tokens, with its bias if it has one."""
    if not 2 <= taps <= _MAX_TAPS:
        cause = f"unsupported: a convolution must have from 2 to {_MAX_TAPS} taps, not {taps}"
        raise ModelError(checkpoint.source, cause)
    weight = checkpoint.tensor(f"{name}.weight", x.width, taps)
    bias = checkpoint.optional(f"{name}.bias", x.width)
    return ops.append(CausalConv(ops.like(x, weight.name), x, weight, bias, silu))
