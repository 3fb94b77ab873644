"""LFM2, its mixture of experts, and LFM3: gated short convolutions, with attention in some layers.

LFM3 adds a norm after each part, a sigmoid gate on each head, and sliding layers with a RoPE of their own.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.families.layers.experts import mixture_of_experts, read_router
from octavo.model.families.layers.recurrent import causal_conv
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer, Experts, Rope
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_MAX_LAYERS = 4096
_ROUTER_EPSILON = 1e-6
_SIGMOID_GATING = 2  # llama.cpp's number for it


def build(checkpoint: Checkpoint, version: int) -> Plan:
    config = checkpoint.config
    layers = LayerBuilder(
        checkpoint, eps=config.number("rms_norm_eps", 1e-5), centered=False, activation="silu"
    )
    types = config.items("layer_types", str)
    if len(types) != layers.count:
        raise ModelError(config.source, "damaged: layer_types does not have one entry for each layer")
    if set(types) == {"conv"}:
        raise ModelError(config.source, "unsupported: none of its layers has attention")
    global_rope = read_rope(checkpoint, layers.head_size)
    local_rope = global_rope
    if version == 3:
        local_rope = read_rope(checkpoint, layers.head_size, "local_rope_parameters", stored_divisors=False)
    has_post_norms = config.flag("use_sandwich_norm", "blk.0.post_attention_norm.weight" in checkpoint)

    def post_norm(x: Buffer, name: str) -> Buffer:
        return layers.norm(x, name) if has_post_norms else x

    x = layers.embed_tokens()
    for n, layer_type in enumerate(types):
        normed = layers.norm(x, f"blk.{n}.attn_norm")
        if layer_type == "conv":
            mixed = _short_conv(layers, normed, f"blk.{n}.shortconv")
        else:
            mixed = _attention(
                layers, normed, n, local_rope if layer_type == "sliding_attention" else global_rope
            )
        x = layers.ops.add(x, post_norm(mixed, f"blk.{n}.post_attention_norm"))
        fed_forward = _feed_forward(layers, layers.norm(x, f"blk.{n}.ffn_norm"), n)
        x = layers.ops.add(x, post_norm(fed_forward, f"blk.{n}.post_ffw_norm"))
    # GGUF files of LFM2 keep the name that the converter first gave the final norm by mistake.
    return layers.logits(x, norm="output_norm" if version == 3 else "token_embd_norm")


def _short_conv(layers: LayerBuilder, x: Buffer, name: str) -> Buffer:
    """Computes out_proj(C * conv(B * value)), where in_proj gives B, C and the value."""
    ops = layers.ops
    taps = layers.checkpoint.config.size("conv_L_cache")
    b, c, value = layers.fused_linears(x, f"{name}.in_proj", [layers.width] * 3)
    convolved = causal_conv(ops, layers.checkpoint, ops.multiply(b, value), f"{name}.conv", taps, silu=False)
    return layers.linear(ops.multiply(c, convolved), f"{name}.out_proj", layers.width)


def _attention(layers: LayerBuilder, x: Buffer, layer: int, rope: Rope) -> Buffer:
    checkpoint = layers.checkpoint
    name = f"blk.{layer}.attn"
    checkpoint.require(f"{name}_q_norm.weight")
    window = layers.window(layer, is_sliding=False, other_types=("conv",))
    qkv = layers.qkv(x, layer)
    gate = None
    if checkpoint.config.flag("use_attention_gate", f"{name}_gate.weight" in checkpoint):
        # It follows the other projections, so that all four are one matmul.
        logits = layers.linear(x, f"{name}_gate", layers.attention_sizes(layer).heads)
        gate = partial(layers.ops.activation, "sigmoid", logits)
    return layers.attention(x, layer, rope=rope, qkv=qkv, gate=gate, window=window)


def _feed_forward(layers: LayerBuilder, x: Buffer, layer: int) -> Buffer:
    checkpoint = layers.checkpoint
    if f"blk.{layer}.ffn_gate_inp.weight" not in checkpoint:
        return layers.feed_forward(x, layer, gated=True)
    if checkpoint.config.flag("use_expert_bias", False):
        checkpoint.require(f"blk.{layer}.exp_probs_b.bias")
    router = read_router(checkpoint.config, "sigmoid", _ROUTER_EPSILON)
    return mixture_of_experts(layers.ops, checkpoint, x, layer, layers.nonlinearity, router=router)


def _fix_config(config: Config) -> dict[str, Any]:
    """Gives what all three share. transformers ignores any `hidden_act`, and prefers `tie_embedding`."""
    is_tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    return {"hidden_act": None, "tie_word_embeddings": is_tied}


def _fix_lfm2_config(config: Config) -> dict[str, Any]:
    """Also derives the MLP's width, and the layers' types from the list that early configurations have."""
    size = config.size("block_ff_dim", config.size("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if multiplier := config.optional_number("block_ffn_dim_multiplier"):
            size = int(multiplier * size)
            size += -size % config.size("block_multiple_of", 256)
    changes = _fix_config(config) | {"intermediate_size": size}
    if "layer_types" not in config:
        numbers = _layer_numbers(config)
        attending = config.items("full_attn_idxs", int, numbers)
        changes["layer_types"] = ["full_attention" if n in attending else "conv" for n in numbers]
    return changes


def _fix_lfm3_config(config: Config) -> dict[str, Any]:
    """Also gives the usual layers: every other one attends, by turns to everything and to a window."""
    if "layer_types" in config:
        return _fix_config(config)
    period = ("sliding_attention", "conv", "full_attention", "conv")
    return _fix_config(config) | {
        "layer_types": [period[n % 4] if n else "conv" for n in _layer_numbers(config)]
    }


def _layer_numbers(config: Config) -> list[int]:
    """Lists the layers. No tensor has been checked yet, and a damaged count must not fill the memory."""
    count = config.size("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise ModelError(config.source, f"unsupported: {count:,} layers")
    return list(range(count))


def _fix_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Drops the kernels' middle axis."""
    kernels = {
        name: replace(tensor, shape=(tensor.rows, tensor.columns))
        for name, tensor in tensors.items()
        if name.endswith(".shortconv.conv.weight")
    }
    return tensors | kernels


def _read_settings(config: Config, keys: Config) -> dict[str, Any]:
    """Reads the layers' types. A convolution has no KV heads. With no pattern, any window is for the rest."""
    has_window = config.optional_size("sliding_window") is not None
    usual = ["sliding_attention" if has_window else "full_attention" for _ in _layer_numbers(config)]
    types = [
        "conv" if config.for_layer(layer).values.get("num_key_value_heads") == 0 else layer_type
        for layer, layer_type in enumerate(config.items("layer_types", str, usual))
    ]
    local_rope = {"rope_theta": keys.values.get("rope.freq_base_swa")}
    return {"layer_types": types, "local_rope_parameters": local_rope}


def _write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    types = config.items("layer_types", str)
    attentions = iter(plan.attentions())
    sliding = [layer_type == "sliding_attention" for layer_type in types]
    return {
        "attention.head_count_kv": [0 if each == "conv" else next(attentions).kv_heads for each in types],
        "attention.sliding_window_pattern": sliding if any(sliding) else None,
    }


def _write_moe_settings(config: Config, plan: Plan) -> dict[str, Any]:
    dense_layers = config.size("num_hidden_layers") - sum(isinstance(op, Experts) for op in plan.ops)
    stated = {
        "leading_dense_block_count": dense_layers,
        "expert_gating_func": _SIGMOID_GATING,
        "expert_weights_scale": None,  # llama.cpp would ignore it, so a model that has one is refused
    }
    return _write_settings(config, plan) | stated


def _write_lfm3_settings(config: Config, plan: Plan) -> dict[str, Any]:
    if not config.flag("use_attention_gate", True) or not any(op.window for op in plan.attentions()):
        cause = "unsupported: GGUF cannot state an LFM3 with no attention gates or with no sliding window"
        raise ModelError(config.source, cause)
    local_base = config.section("local_rope_parameters").number("rope_theta", 10000.0)
    return _write_settings(config, plan) | {"rope.freq_base_swa": float(local_base)}


_DEFAULTS = {
    "vocab_size": 65536,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
}
_MOE_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "use_expert_bias": True,
}
_LFM3_DEFAULTS = {
    "vocab_size": 128000,
    "hidden_size": 2048,
    "intermediate_size": 7680,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    },
}
_TENSOR_NAMES = {
    "operator_norm": "attn_norm",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}
_LFM2_TENSOR_NAMES = {
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "embedding_norm": "token_embd_norm",
}
_MOE_TENSOR_NAMES = {
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "feed_forward.experts.*.w1": "ffn_gate",
    "feed_forward.experts.*.w2": "ffn_down",
    "feed_forward.experts.*.w3": "ffn_up",
    "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "feed_forward.experts.down_proj": "ffn_down_exps.weight",
}
_LFM3_TENSOR_NAMES = {
    "self_attn.gate_proj": "attn_gate",
    "self_attn.g_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "embedding_norm": "output_norm",
}
_HUGGINGFACE = HuggingFaceSpec(spellings={"norm_eps": "rms_norm_eps"}, fix_tensors=_fix_tensors)
_GGUF = GgufSpec(
    architecture="lfm2",
    settings={"conv_L_cache": ("shortconv.l_cache", int)},
    read_settings=_read_settings,
    write_settings=_write_settings,
    unwritable_tensors=(r"\.shortconv\..*\.bias$",),
)

FAMILIES = [
    Family(
        name="LFM2",
        model_type="lfm2",
        build=partial(build, version=2),
        per_layer_settings=("num_key_value_heads",),
        huggingface=replace(
            _HUGGINGFACE,
            wrappers=("lfm2_vl",),
            defaults=_DEFAULTS
            | {"hidden_size": 2560, "intermediate_size": 12288, "block_ffn_dim_multiplier": 1},
            fix_config=_fix_lfm2_config,
            tensor_names=_TENSOR_NAMES | _LFM2_TENSOR_NAMES,
        ),
        gguf=_GGUF,
    ),
    Family(
        name="LFM2 MoE",
        model_type="lfm2_moe",
        build=partial(build, version=2),
        per_layer_settings=("num_key_value_heads",),
        huggingface=replace(
            _HUGGINGFACE,
            defaults=_DEFAULTS | _MOE_DEFAULTS,
            fix_config=_fix_config,
            tensor_names=_TENSOR_NAMES | _LFM2_TENSOR_NAMES | _MOE_TENSOR_NAMES,
        ),
        gguf=replace(_GGUF, architecture="lfm2moe", write_settings=_write_moe_settings),
    ),
    Family(
        name="LFM3",
        model_type="lfm3",
        build=partial(build, version=3),
        per_layer_settings=("num_key_value_heads",),
        huggingface=replace(
            _HUGGINGFACE,
            wrappers=("lfm3_vl",),
            defaults=_DEFAULTS | _LFM3_DEFAULTS,
            fix_config=_fix_lfm3_config,
            tensor_names=_TENSOR_NAMES | _LFM3_TENSOR_NAMES,
        ),
        gguf=replace(_GGUF, architecture="lfm3", write_settings=_write_lfm3_settings),
    ),
]
