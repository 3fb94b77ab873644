"""Granite: Llama with a multiplier on the embedding, the attention scores, each residual and the logits."""

from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec
from octavo.model.families.layers import LayerBuilder, head_size_of
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    eps = config.number("rms_norm_eps", 1e-6)
    layers = LayerBuilder(checkpoint, eps=eps, centered=False, activation="silu")
    rope = read_rope(checkpoint, layers.head_size)
    attention_scale = config.number("attention_multiplier", 1.0)
    residual_scale = config.number("residual_multiplier", 1.0)
    x = layers.ops.scale(layers.embed_tokens(), config.number("embedding_multiplier", 1.0))
    for n in range(layers.count):
        attended = layers.attention(layers.norm(x, f"blk.{n}.attn_norm"), n, rope=rope, scale=attention_scale)
        x = layers.ops.add(x, layers.ops.scale(attended, residual_scale))
        fed_forward = layers.feed_forward(layers.norm(x, f"blk.{n}.ffn_norm"), n, gated=True)
        x = layers.ops.add(x, layers.ops.scale(fed_forward, residual_scale))
    return layers.logits(x, factor=1 / config.number("logits_scaling", 1.0))


def _read_settings(config: Config, keys: Config) -> dict[str, Any]:
    """Reads the multipliers. To llama.cpp 0 means none, and scores with none are scaled as in Llama."""
    if not keys.flag("rope.scaling.finetuned", True):  # llama.cpp's switch for RoPE in this family
        raise ModelError(keys.source, "unsupported: a Granite with no RoPE")
    usual_scale = max(head_size_of(config), 1) ** -0.5
    return {
        "embedding_multiplier": config.optional_number("embedding_multiplier"),
        "attention_multiplier": config.optional_number("attention_multiplier") or usual_scale,
        "residual_multiplier": config.optional_number("residual_multiplier"),
    }


def _write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    """States two multipliers even if the configuration leaves them out, since llama.cpp would not take 1."""
    return {
        "attention.scale": float(plan.attentions()[0].scale),
        "logit_scale": float(config.number("logits_scaling", 1.0)),
    }


FAMILIES = [
    Family(
        name="Granite",
        model_type="granite",
        build=build,
        gguf=GgufSpec(
            architecture="granite",
            interleaves_rope=True,
            read_settings=_read_settings,
            write_settings=_write_settings,
        ),
    )
]
