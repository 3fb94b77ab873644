"""Chooses the shader for each op that keeps a recurrent state. They are in `shaders/recurrent/`."""

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import numpy as np

from octavo.model.plan.ops import CausalConv, GatedDeltaRule, MambaScan
from octavo.model.weights.types import Floats

Recurrent: TypeAlias = CausalConv | GatedDeltaRule | MambaScan

_LARGEST_STEP = 1e38  # WGSL cannot spell infinity


class RecurrentShader(NamedTuple):
    name: str
    kept: int  # floats of the state for each column of the output
    learned: Floats  # the op's weights, for one binding
    constants: dict[str, Hashable]


def shader_for(op: Recurrent) -> RecurrentShader:
    match op:
        case CausalConv():
            bias = op.bias.values() if op.bias else np.zeros(op.x.width, np.float32)
            learned = np.vstack([op.weight.values().T, bias])
            return RecurrentShader("causal_conv", op.taps - 1, learned, {"silu": op.silu})
        case GatedDeltaRule():
            learned = np.stack([op.decay_rate.values(), op.alpha_bias.values()], axis=1)
            constants: dict[str, Hashable] = {
                "heads": op.value_heads,
                "key_heads": op.key_heads,
                "eps": float(op.eps),
            }
            return RecurrentShader("delta_rule", op.key_size, learned, constants)
        case MambaScan():
            learned = np.stack([op.dt_bias.values(), op.a.values(), op.d.values()], axis=1)
            constants = {
                "sizes": op.sizes,
                "min_step": float(op.min_step),
                "max_step": float(min(op.max_step, _LARGEST_STEP)),
            }
            return RecurrentShader("mamba_scan", op.sizes.state_size, learned, constants)
