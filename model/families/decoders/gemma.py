"""Gemma 1, 2 and 3: a scaled embedding, gated GELU, and an RMSNorm that multiplies by 1 + w.

Gemma 2 adds a norm after each part, soft caps and sliding-window layers. Gemma 3 has a norm on each head in
place of the cap on attention scores, and gives the sliding layers a RoPE of their own.
"""

from functools import partial
from typing import Any

from octavo.model.families.encoders import embedding_gemma
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor


def build(checkpoint: Checkpoint, version: int) -> Plan:
    config = checkpoint.config
    eps = config.number("rms_norm_eps", 1e-6)
    layers = LayerBuilder(checkpoint, eps=eps, centered=False, activation="gelu_new")
    is_gemma3 = version == 3
    causal = not (is_gemma3 and embedding_gemma.is_bidirectional(config))
    period = config.size("sliding_window_pattern", 6 if is_gemma3 else 2)  # the last of each has no window
    global_rope = read_rope(checkpoint, layers.head_size)
    local_rope = global_rope
    if is_gemma3:
        local_rope = read_rope(checkpoint, layers.head_size, "local_rope_parameters")
    scale = config.number("query_pre_attn_scalar", layers.head_size) ** -0.5
    cap = None if is_gemma3 else config.optional_number("attn_logit_softcapping")

    def post_norm(x: Buffer, name: str) -> Buffer:
        return x if version == 1 else layers.norm(x, name)

    options: dict[str, Any] = {"cap": cap, "causal": causal, "whole_images": checkpoint.image_stages > 0}
    x = layers.with_images(layers.ops.scale(layers.embed_tokens(), layers.width**0.5))
    for n in range(layers.count):
        if is_gemma3:
            checkpoint.require(f"blk.{n}.attn_q_norm.weight")
        window = layers.window(n, (n + 1) % period > 0)
        rope = local_rope if window else global_rope
        normed = layers.norm(x, f"blk.{n}.attn_norm")
        attended = layers.attention(normed, n, rope=rope, scale=scale, window=window, **options)
        x = layers.ops.add(x, post_norm(attended, f"blk.{n}.post_attention_norm"))
        fed_forward = layers.feed_forward(layers.norm(x, f"blk.{n}.ffn_norm"), n, gated=True)
        x = layers.ops.add(x, post_norm(fed_forward, f"blk.{n}.post_ffw_norm"))
    if not causal:
        layers.norm(layers.ops.select_rows(x), "output_norm")
        return layers.ops.finish(layers.context_length)
    return layers.logits(x, cap=config.optional_number("final_logit_softcapping"))


def _add_one_to_norms(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Turns each norm's w into 1 + w, so that the usual RMSNorm serves. A GGUF has the 1 added already."""
    norms = {
        name: Tensor.from_array(tensor.name, tensor.values() + 1)
        for name, tensor in tensors.items()
        if name.endswith("norm.weight")
    }
    return tensors | norms


def _fix_gemma2_config(config: Config) -> dict[str, Any]:
    """Takes the activation from `hidden_activation`. transformers ignores any `hidden_act`."""
    return {"hidden_act": config.values.get("hidden_activation")}


def _fix_gemma3_config(config: Config) -> dict[str, Any]:
    """Does as for Gemma 2, and takes the local RoPE base from its place before transformers 5."""
    local_rope = {
        "rope_theta": config.values.get("rope_local_base_freq"),
        **config.section("local_rope_parameters").values,
    }
    return (
        _fix_gemma2_config(config)
        | {"local_rope_parameters": local_rope}
        | embedding_gemma.fix_config(config)
    )


def _read_attention_scale(config: Config, largest_layers: int | None = None) -> dict[str, Any]:
    """Reads the scale of the attention scores.

    The largest model of a generation derives it from its width. No key says so, and llama.cpp tells that
    model by its number of layers.
    """
    if config.size("num_hidden_layers") == largest_layers:
        return {"query_pre_attn_scalar": config.size("hidden_size") / config.size("num_attention_heads")}
    if scale := config.optional_number("attention_multiplier"):
        return {"query_pre_attn_scalar": scale**-2}
    return {}


def _read_gemma2_settings(config: Config, keys: Config) -> dict[str, Any]:
    absent = {key: default for key, default in _GEMMA2_DEFAULTS.items() if key not in config}
    return absent | _read_attention_scale(config, largest_layers=46)


def _read_gemma3_settings(config: Config, keys: Config) -> dict[str, Any]:
    local_rope = {"rope_theta": keys.values.get("rope.freq_base_swa")}
    return {
        "local_rope_parameters": local_rope,
        **_read_attention_scale(config, largest_layers=62),
        **embedding_gemma.read_gguf_settings(config, keys),
    }


def _write_gemma3_settings(config: Config, plan: Plan) -> dict[str, Any]:
    local_rope = config.section("local_rope_parameters")
    return {
        "rope.freq_base_swa": float(local_rope.number("rope_theta", 10000.0)),
        **embedding_gemma.write_gguf_settings(config, plan),
    }


# From Gemma 2 on.
_DEFAULTS = {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096, "num_attention_heads": 8}
_TENSOR_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
# llama.cpp assumes these too, and early GGUFs leave them out.
_GEMMA2_DEFAULTS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window": 4096}
_GEMMA3_DEFAULTS = {
    "num_key_value_heads": 4,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
}

FAMILIES = [
    Family(
        name="Gemma",
        model_type="gemma",
        build=partial(build, version=1),
        huggingface=HuggingFaceSpec(
            defaults={"head_dim": 256},
            # These models say "gelu", but were trained with its approximation.
            fix_config=lambda config: {"hidden_act": "gelu_pytorch_tanh"},
            fix_tensors=_add_one_to_norms,
        ),
        gguf=GgufSpec(architecture="gemma", read_settings=lambda config, keys: _read_attention_scale(config)),
    ),
    Family(
        name="Gemma 2",
        model_type="gemma2",
        build=partial(build, version=2),
        huggingface=HuggingFaceSpec(
            defaults=_DEFAULTS | _GEMMA2_DEFAULTS,
            fix_config=_fix_gemma2_config,
            tensor_names=_TENSOR_NAMES,
            fix_tensors=_add_one_to_norms,
        ),
        gguf=GgufSpec(architecture="gemma2", read_settings=_read_gemma2_settings),
    ),
    Family(
        name="Gemma 3",
        model_type="gemma3_text",
        build=partial(build, version=3),
        fix_checkpoint=embedding_gemma.note_missing_dense_modules,
        huggingface=HuggingFaceSpec(
            wrappers=("gemma3",),
            defaults=_DEFAULTS | _GEMMA3_DEFAULTS,
            fix_config=_fix_gemma3_config,
            tensor_names=_TENSOR_NAMES,
            fix_tensors=_add_one_to_norms,
        ),
        gguf=GgufSpec(
            architecture="gemma3",
            variants={embedding_gemma.ARCHITECTURE: embedding_gemma.is_bidirectional},
            read_settings=_read_gemma3_settings,
            write_settings=_write_gemma3_settings,
        ),
    ),
]
