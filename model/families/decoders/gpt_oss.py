"""gpt-oss: attention with sinks and alternating windows, and experts with biases and a clamped SwiGLU."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.families.layers.experts import Router, mixture_of_experts
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.plan.ops.experts import ClampedSwiGlu
from octavo.model.weights import mxfp4
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_REQUIRED = (
    "attn_sinks.weight",
    "ffn_gate_inp.bias",
    "ffn_gate_exps.bias",
    "ffn_up_exps.bias",
    "ffn_down_exps.bias",
)


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    eps = config.number("rms_norm_eps", 1e-5)
    layers = LayerBuilder(checkpoint, eps=eps, centered=False, activation="silu")
    rope = read_rope(checkpoint, layers.head_size)
    period = config.size("sliding_window_pattern", 2)  # the last layer of each has no window
    router = Router(config.size("num_experts_per_tok"))
    swiglu = ClampedSwiGlu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    x = layers.embed_tokens()
    for n in range(layers.count):
        for name in _REQUIRED:
            checkpoint.require(f"blk.{n}.{name}")
        if config.flag("attention_bias", False):  # a GGUF has no such key
            for part in ("q", "k", "v", "output"):
                checkpoint.require(f"blk.{n}.attn_{part}.bias")
        normed = layers.norm(x, f"blk.{n}.attn_norm")
        window = layers.window(n, (n + 1) % period != 0)
        x = layers.ops.add(x, layers.attention(normed, n, rope=rope, window=window))
        normed = layers.norm(x, f"blk.{n}.post_attention_norm")
        x = layers.ops.add(x, mixture_of_experts(layers.ops, checkpoint, normed, n, swiglu, router=router))
    return layers.logits(x)


_USUAL_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _fix_config(config: Config) -> Mapping[str, Any]:
    changes: dict[str, Any] = {"moe_intermediate_size": config.size("intermediate_size")}
    rope = config.section("rope_parameters")
    if "unstated" in rope and not config.values.get("rope_scaling"):
        changes["rope_parameters"] = rope.updated(_USUAL_YARN).values
    return changes


_EXPERTS = re.compile(
    r"(?P<layer>blk\.[0-9]+)\.experts\.(?P<projection>gate_up|down)\.(?P<part>floats|blocks|bias)"
)
# Which of a saved projection's outputs belong to each of the checkpoint's.
_OUTPUTS = {"gate_up": {"gate": slice(0, None, 2), "up": slice(1, None, 2)}, "down": {"down": slice(None)}}


def _split_experts(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Gives each expert its own gate, up and down matrices, as [outputs, inputs]."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if (saved := _EXPERTS.fullmatch(name)) is None:
            continue
        del result[name]
        scales = result.pop(name.replace("blocks", "scales"), None) if saved["part"] == "blocks" else None
        for projection, outputs in _OUTPUTS[saved["projection"]].items():
            stem = f"{saved['layer']}.ffn_{projection}"
            if saved["part"] == "bias":
                result[f"{stem}_exps.bias"] = _biases(tensor, outputs, config.source)
                continue
            if saved["part"] == "blocks":
                matrices = mxfp4.matrices(tensor, scales, outputs, config.source)
            else:
                matrices = _float_matrices(tensor, outputs, config.source)
            result |= {f"{stem}.{expert}.weight": matrix for expert, matrix in enumerate(matrices)}
    return result


def _float_matrices(stack: Tensor, outputs: slice, source: Path) -> list[Tensor]:
    """Gives some outputs of each matrix in a stack of [experts, inputs, outputs]."""
    _check_floats(stack, 3, source)
    kept = np.arange(stack.columns)[outputs]
    return [stack.matrix_at(expert).transposed().select(kept) for expert in range(stack.shape[0])]


def _biases(table: Tensor, outputs: slice, source: Path) -> Tensor:
    """Gives some columns of a table of [experts, outputs]."""
    _check_floats(table, 2, source)
    return table.transposed().select(np.arange(table.columns)[outputs]).transposed()


def _check_floats(tensor: Tensor, axes: int, source: Path) -> None:
    if len(tensor.shape) != axes or not tensor.type.is_float:
        found = f"tensor {tensor.name} has shape {list(tensor.shape)} and type {tensor.type.name}"
        raise ModelError(source, f"damaged: {found}, but it must be floats with {axes} axes")


def _read_settings(config: Config, keys: Config) -> Mapping[str, Any]:
    """The first GGUF files do not say that YaRN's ramp is left unrounded."""
    rope = config.section("rope_parameters")
    return {"rope_parameters": rope.updated({"truncate": rope.flag("truncate", False)}).values}


def _write_settings(config: Config, plan: Plan) -> Mapping[str, Any]:
    """States a truncated ramp, which transformers assumes and `_read_settings` does not."""
    rope = config.section("rope_parameters")
    is_yarn = rope.text("rope_type", "default") == "yarn"
    return {"rope.scaling.yarn_truncate": rope.flag("truncate", True) if is_yarn else None}


FAMILIES = [
    Family(
        name="gpt-oss",
        model_type="gpt_oss",
        build=build,
        huggingface=HuggingFaceSpec(
            quantizations=("mxfp4",),
            defaults={
                "sliding_window": 128,
                "head_dim": 64,
                "attention_bias": True,
                "rope_theta": 150000.0,
                "rope_parameters": {"unstated": True},  # YaRN's defaults apply together, or not at all
            },
            fix_config=_fix_config,
            tensor_names={
                "self_attn.sinks": "attn_sinks.weight",
                "post_attention_layernorm": "post_attention_norm",
                "mlp.router": "ffn_gate_inp",
                **{
                    f"mlp.experts.{projection}_proj{suffix}": f"experts.{projection}.{part}"
                    for projection in _OUTPUTS
                    for suffix, part in (
                        ("", "floats"),
                        ("_blocks", "blocks"),
                        ("_scales", "scales"),
                        ("_bias", "bias"),
                    )
                },
            },
            fix_tensors=_split_experts,
        ),
        gguf=GgufSpec(architecture="gpt-oss", read_settings=_read_settings, write_settings=_write_settings),
    )
]
