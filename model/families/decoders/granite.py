"""Granite: Llama with a multiplier on the embedding, the attention scores, each residual and the logits.

Its feed-forward is an MLP, or experts, or experts beside an MLP that they share.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder, head_size_of
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

Mixer: TypeAlias = Callable[[LayerBuilder, Buffer, int], Buffer]


def build(checkpoint: Checkpoint, mixers: Mapping[int, Mixer] = MappingProxyType({})) -> Plan:
    """Builds a Granite. A layer that is in `mixers` has that in place of attention."""
    config = checkpoint.config
    eps = config.number("rms_norm_eps", 1e-6)
    layers = LayerBuilder(checkpoint, eps=eps, centered=False, activation="silu")
    rope = read_rope(checkpoint, layers.head_size) if config.flag("uses_rope", True) else None
    attention_scale = config.number("attention_multiplier", 1.0)
    residual_scale = config.number("residual_multiplier", 1.0)
    has_shared_expert = config.optional_size("num_experts") and config.optional_size(
        "shared_intermediate_size"
    )
    x = layers.ops.scale(layers.embed_tokens(), config.number("embedding_multiplier", 1.0))
    for n in range(layers.count):
        normed = layers.norm(x, f"blk.{n}.attn_norm")
        if n in mixers:
            mixed = mixers[n](layers, normed, n)
        else:
            mixed = layers.attention(normed, n, rope=rope, scale=attention_scale)
        x = layers.ops.add(x, layers.ops.scale(mixed, residual_scale))
        if has_shared_expert:
            checkpoint.require(f"blk.{n}.ffn_up_shexp.weight")
        fed_forward = layers.feed_forward(layers.norm(x, f"blk.{n}.ffn_norm"), n, gated=True)
        x = layers.ops.add(x, layers.ops.scale(fed_forward, residual_scale))
    return layers.logits(x, factor=1 / config.number("logits_scaling", 1.0))


def fix_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Splits the shared MLP's gate from its up projection. With no experts, it is the layer's plain MLP."""
    suffix = "_shexp" if config.optional_size("num_experts") else ""
    fixed = {}
    for name, tensor in tensors.items():
        if name.endswith("ffn_gate_up_shexp.weight") and len(tensor.shape) == 2:
            halves = np.array_split(np.arange(tensor.rows), 2)
            for part, rows in zip(("gate", "up"), halves, strict=True):
                fixed[name.replace("gate_up_shexp", part + suffix)] = tensor.select(rows)
        else:
            fixed[name.replace("ffn_down_shexp", f"ffn_down{suffix}")] = tensor
    return fixed


def read_settings(config: Config, keys: Config) -> dict[str, Any]:
    """Reads the multipliers. To llama.cpp 0 means none, and scores with none are scaled as in Llama."""
    usual_scale = max(head_size_of(config), 1) ** -0.5
    return {
        "embedding_multiplier": config.optional_number("embedding_multiplier"),
        "attention_multiplier": config.optional_number("attention_multiplier") or usual_scale,
        "residual_multiplier": config.optional_number("residual_multiplier"),
        "uses_rope": keys.flag("rope.scaling.finetuned", True),  # llama.cpp's switch for it in this family
    }


def write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    """States two multipliers even if the configuration leaves them out, since llama.cpp would not take 1."""
    return {
        "attention.scale": float(config.number("attention_multiplier", 1.0)),
        "logit_scale": float(config.number("logits_scaling", 1.0)),
        "rope.scaling.finetuned": config.optional_flag("uses_rope"),
    }


WITH_EXPERTS = HuggingFaceSpec(
    defaults={"num_experts": 8, "num_experts_per_tok": 2},
    tensor_names={
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        # The same three, as transformers 5 names them in memory, and so as some trainers save them.
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
    },
    fix_tensors=fix_tensors,
)
GGUF = GgufSpec(
    architecture="granite",
    settings={"shared_intermediate_size": ("expert_shared_feed_forward_length", int)},
    interleaves_rope=True,
    read_settings=read_settings,
    write_settings=write_settings,
)
_MOE = Family(
    name="Granite MoE",
    model_type="granitemoe",
    build=build,
    huggingface=WITH_EXPERTS,
    gguf=replace(GGUF, architecture="granitemoe"),
)

FAMILIES = [
    Family(name="Granite", model_type="granite", build=build, gguf=GGUF),
    _MOE,
    replace(_MOE, model_type="granitemoeshared"),
]
