"""Qwen3.5, dense or with experts. Most layers are Gated DeltaNet, and the rest are gated attention."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.families.layers.recurrent import causal_conv
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.ops import Buffer, GatedDeltaRule, Rope
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes

_MAX_KEY_SIZE = 512  # the delta rule keeps the keys of some dozen tokens on a thread's stack


class _DeltaSizes(NamedTuple):
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_width


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    layers = LayerBuilder(
        checkpoint, eps=config.number("rms_norm_eps", 1e-6), centered=False, activation="silu"
    )
    if layers.nonlinearity != "silu":  # the convolution would have it too
        raise ModelError(config.source, f"unsupported activation {config.text('hidden_act')}")
    rope = read_rope(checkpoint, layers.head_size, mrope_section=_MROPE_SECTIONS)
    x = layers.with_images(layers.embed_tokens())
    for n, is_recurrent in enumerate(_recurrent_layers(config)):
        normed = layers.norm(x, f"blk.{n}.attn_norm")
        if is_recurrent:
            x = layers.ops.add(x, _gated_delta_net(layers, normed, n))
        else:
            x = layers.ops.add(x, _gated_attention(layers, normed, n, rope))
        normed = layers.norm(x, f"blk.{n}.post_attention_norm")
        if f"blk.{n}.ffn_gate_inp.weight" in checkpoint:
            checkpoint.require(f"blk.{n}.ffn_gate_inp_shexp.weight")
        x = layers.ops.add(x, layers.feed_forward(normed, n, gated=True))
        x = layers.with_images(x, stage=n + 1)
    return layers.logits(x)


def _gated_delta_net(layers: LayerBuilder, x: Buffer, layer: int) -> Buffer:
    checkpoint = layers.checkpoint
    ops = layers.ops
    sizes = _delta_sizes(checkpoint.config)
    name = f"blk.{layer}.ssm"
    qkv = layers.linear(x, f"blk.{layer}.attn_qkv", sizes.qkv_width)
    gate = layers.linear(x, f"blk.{layer}.attn_gate", sizes.value_width)
    # These two are small, and an error in them lasts as long as the state does.
    beta, alpha = (
        ops.linear(x, checkpoint.tensor(f"{name}_{part}.weight", sizes.value_heads, x.width), sensitive=True)
        for part in ("beta", "alpha")
    )
    taps = checkpoint.config.size("linear_conv_kernel_dim")
    rule = GatedDeltaRule(
        qkv=causal_conv(ops, checkpoint, qkv, f"{name}_conv1d", taps, silu=True),
        out=ops.like(gate, "delta_rule"),
        alpha=alpha,
        beta=beta,
        decay_rate=checkpoint.tensor(f"{name}_a", sizes.value_heads),
        alpha_bias=checkpoint.tensor(f"{name}_dt.bias", sizes.value_heads),
        key_heads=sizes.key_heads,
        key_size=sizes.key_size,
    )
    normed = layers.norm(ops.append(rule), f"{name}_norm", sizes.value_size)
    return layers.linear(ops.activation("silu", gate, normed), f"{name}_out", layers.width)


def _gated_attention(layers: LayerBuilder, x: Buffer, layer: int, rope: Rope) -> Buffer:
    """Applies attention. The rows of Q's matrix give each head its query, and then the gate on its output."""
    checkpoint = layers.checkpoint
    name = f"blk.{layer}.attn"
    heads, kv_heads, head_size = layers.attention_sizes(layer)
    kv_width = kv_heads * head_size
    q_rows = heads * 2 * head_size
    is_fused = f"{name}_qkv.weight" in checkpoint
    matrix = f"{name}_qkv" if is_fused else f"{name}_q"
    total_rows = q_rows + 2 * kv_width if is_fused else q_rows
    weight = checkpoint.tensor(f"{matrix}.weight", total_rows, x.width)
    bias = checkpoint.optional(f"{matrix}.bias", total_rows)
    rows = np.arange(q_rows).reshape(heads, 2, head_size)
    parts = [rows[:, 0].ravel(), rows[:, 1].ravel()]
    if is_fused:
        parts += np.split(np.arange(q_rows, total_rows), 2)
    q, gate, *kv = (layers.ops.linear(x, weight.select(part), bias and bias.select(part)) for part in parts)
    k, v = kv or (layers.linear(x, f"{name}_{part}", kv_width) for part in "kv")
    checkpoint.require(f"{name}_q_norm.weight")
    apply_gate = partial(layers.ops.activation, "sigmoid", gate)
    return layers.attention(x, layer, rope=rope, qkv=(q, k, v), gate=apply_gate)


def _recurrent_layers(config: Config) -> Iterator[bool]:
    """Says of each layer whether it is Gated DeltaNet. It is lazy, since a damaged count may be huge."""
    count = config.size("num_hidden_layers")
    if "layer_types" not in config:
        interval = config.size("full_attention_interval", 4)
        return ((layer + 1) % interval != 0 for layer in range(count))
    types = config.items("layer_types", str)
    if others := set(types) - {"linear_attention", "full_attention"}:
        raise ModelError(config.source, f"unsupported layer type {min(others)}")
    if len(types) != count:
        raise ModelError(
            config.source, f"damaged: it states the types of {len(types)} layers, but has {count}"
        )
    return (kind == "linear_attention" for kind in types)


def _delta_sizes(config: Config) -> _DeltaSizes:
    sizes = _DeltaSizes(
        key_heads=config.size("linear_num_key_heads"),
        key_size=config.size("linear_key_head_dim"),
        value_heads=config.size("linear_num_value_heads"),
        value_size=config.size("linear_value_head_dim"),
    )
    if sizes.value_heads % sizes.key_heads:
        cause = f"damaged: {sizes.value_heads} value heads cannot share {sizes.key_heads} key heads"
        raise ModelError(config.source, cause)
    if sizes.key_size > _MAX_KEY_SIZE:
        raise ModelError(config.source, f"unsupported key head size {sizes.key_size}")
    return sizes


def _fix_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    sizes = _delta_sizes(config)
    fixed = {}
    for name, tensor in tensors.items():
        part = name.split(".", 2)[-1]
        if name.endswith("norm.weight") and part != "ssm_norm.weight":
            tensor = Tensor.from_array(tensor.name, tensor.values() + 1)
        elif part == "ssm_a":
            tensor = Tensor.from_array(tensor.name, -np.exp(tensor.values()))
        elif part == "ssm_conv1d.weight":
            tensor = replace(tensor, shape=(tensor.rows, tensor.columns))
        fixed[name] = _with_tiled_value_heads(part, tensor, sizes)
    return fixed


def _with_tiled_value_heads(part: str, tensor: Tensor, sizes: _DeltaSizes) -> Tensor:
    """Reorders the value heads as GGUF has them.

    In safetensors, those that share a key head are neighbours. In GGUF they take the key heads in turn.
    A tensor of the wrong shape is left for the builder to refuse.
    """
    if sizes.value_heads == sizes.key_heads:
        return tensor
    # The axis that has the heads, how many of its elements come before them, and how many each head has.
    qkv = (0, sizes.qkv_width - sizes.value_width, sizes.value_size)
    places = {
        "attn_qkv.weight": qkv,
        "ssm_conv1d.weight": qkv,
        "attn_gate.weight": (0, 0, sizes.value_size),
        "ssm_out.weight": (-1, 0, sizes.value_size),
        **dict.fromkeys(("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"), (0, 0, 1)),
    }
    if part not in places:
        return tensor
    axis, start, size = places[part]
    if tensor.shape[axis] != start + sizes.value_heads * size:
        return tensor
    grouped = np.arange(start, tensor.shape[axis]).reshape(sizes.key_heads, -1, size)
    if axis == 0:
        return tensor.select(np.concatenate([np.arange(start), grouped.swapaxes(0, 1).ravel()]))
    if size % tensor.type.block_size:
        raise ModelError(
            tensor.name, f"unsupported: a head of {size} is not whole blocks of {tensor.type.name}"
        )

    def read(first: int, stop: int) -> Bytes:
        heads = tensor.read(first, stop).reshape(stop - first, *grouped.shape[:2], -1)
        return heads.swapaxes(1, 2).reshape(stop - first, -1)

    return replace(tensor, read=read)


def _read_settings(config: Config, keys: Config) -> dict[str, Any]:
    """Reads what differs by layer. Ollama's files mark a recurrent layer by giving it no KV heads."""
    if not keys.flag("ssm.v_head_reordered", True):
        raise ModelError(keys.source, "unsupported: its value heads are not in llama.cpp's order")
    recurrent = keys.items("attention.recurrent_layers", bool, [])
    kv_heads = keys.values.get("attention.head_count_kv")
    if not recurrent and isinstance(kv_heads, list) and 0 in kv_heads:
        recurrent = [count == 0 for count in kv_heads]
    sections = keys.items("rope.dimension_sections", int, _MROPE_SECTIONS)
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent] or None,
        "linear_value_head_dim": keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank"),
        "rope_parameters": config.section("rope_parameters").updated({"mrope_section": sections}).values,
    }


def _write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    sections = config.section("rope_parameters").items("mrope_section", int, _MROPE_SECTIONS)
    return {
        "attention.recurrent_layers": list(_recurrent_layers(config)),
        "full_attention_interval": config.size("full_attention_interval", 4),
        "rope.dimension_sections": [*sections, 0, 0, 0][:4],
        "ssm.inner_size": _delta_sizes(config).value_width,
    }


def _fix_gguf_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Splits the matrices that newer files fuse, and gives Ollama's `ssm_dt` its usual name."""
    sizes = _delta_sizes(config)
    fusions = {
        "attn_qkv_gate.weight": ("attn_qkv", sizes.qkv_width, "attn_gate"),
        "ssm_beta_alpha.weight": ("ssm_beta", sizes.value_heads, "ssm_alpha"),
    }
    fixed = {}
    for name, tensor in tensors.items():
        part = name.split(".", 2)[-1]
        if part in fusions and tensor.rows > fusions[part][1]:
            first, rows, second = fusions[part]
            fixed[name.replace(part, f"{first}.weight")] = tensor.select(np.arange(rows))
            fixed[name.replace(part, f"{second}.weight")] = tensor.select(np.arange(rows, tensor.rows))
        else:
            fixed[f"{name}.bias" if part == "ssm_dt" else name] = tensor
    return fixed


_MROPE_SECTIONS = [11, 11, 10]
_DEFAULTS = {
    "vocab_size": 248320,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "tie_word_embeddings": False,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DENSE_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
}
_MOE_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_HUGGINGFACE = HuggingFaceSpec(
    wrappers=("qwen3_5",),
    defaults=_DEFAULTS | _DENSE_DEFAULTS,
    tensor_names={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
    fix_tensors=_fix_tensors,
)
_GGUF = GgufSpec(
    architecture="qwen35",
    settings={
        "linear_conv_kernel_dim": ("ssm.conv_kernel", int),
        "linear_key_head_dim": ("ssm.state_size", int),
        "linear_num_key_heads": ("ssm.group_count", int),
        "linear_num_value_heads": ("ssm.time_step_rank", int),
        "full_attention_interval": ("full_attention_interval", int),
        "shared_expert_intermediate_size": ("expert_shared_feed_forward_length", int),
    },
    read_settings=_read_settings,
    write_settings=_write_settings,
    fix_tensors=_fix_gguf_tensors,
)

FAMILIES = [
    Family(
        name="Qwen3.5",
        model_type="qwen3_5_text",
        build=build,
        per_layer_settings=("num_key_value_heads",),
        huggingface=_HUGGINGFACE,
        gguf=_GGUF,
    ),
    Family(
        name="Qwen3.5-MoE",
        model_type="qwen3_5_moe_text",
        build=build,
        per_layer_settings=("num_key_value_heads",),
        huggingface=replace(
            _HUGGINGFACE,
            wrappers=("qwen3_5_moe",),
            defaults=_DEFAULTS | _MOE_DEFAULTS,
            fix_config=lambda config: {"norm_topk_prob": True},  # whatever the file says
        ),
        gguf=replace(_GGUF, architecture="qwen35moe"),
    ),
]
