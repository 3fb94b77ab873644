"""Qwen3-VL's text model, dense or with experts. It is Qwen3, with M-RoPE for the tokens of images."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.model.families.decoders import llama
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_MROPE_SECTIONS = [24, 20, 20]


def build(checkpoint: Checkpoint) -> Plan:
    for layer in range(checkpoint.config.size("num_hidden_layers")):
        checkpoint.require(f"blk.{layer}.attn_q_norm.weight")
    return llama.build(checkpoint, is_sliding=lambda layer: False, mrope_section=_MROPE_SECTIONS)


def _transpose_experts(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Splits the stacks of the published models, whose matrices are [inputs, outputs], into their experts."""
    fixed = dict(tensors)
    count, width, size = map(config.size, ("num_experts", "hidden_size", "moe_intermediate_size"))
    for name, downs in tensors.items():
        layer = re.fullmatch(r"(blk\.[0-9]+)\.ffn_down_exps\.weight", name)
        fused_name = name.replace("down", "gate_up")
        if not layer or downs.shape != (count, size, width) or fused_name not in tensors:
            continue
        if tensors[fused_name].shape != (count, width, 2 * size):
            continue
        del fixed[name], fixed[fused_name]
        for expert in range(count):
            fused = tensors[fused_name].matrix_at(expert).transposed()
            fixed[f"{layer[1]}.ffn_gate.{expert}.weight"] = fused.select(np.arange(size))
            fixed[f"{layer[1]}.ffn_up.{expert}.weight"] = fused.select(np.arange(size, 2 * size))
            fixed[f"{layer[1]}.ffn_down.{expert}.weight"] = downs.matrix_at(expert).transposed()
    return fixed


def _fix_config(config: Config) -> dict[str, Any]:
    """Counts the layers that take DeepStack's features, which llama.cpp needs to know of a text model."""
    inner_layers = config.section("vision_config").items("deepstack_visual_indexes", int, [8, 16, 24])
    return {"num_deepstack_layers": len(inner_layers), "norm_topk_prob": True}


def _read_settings(config: Config, keys: Config) -> dict[str, Any]:
    sections = keys.items("rope.dimension_sections", int, _MROPE_SECTIONS)
    return {"rope_parameters": config.section("rope_parameters").updated({"mrope_section": sections}).values}


def _write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    sections = config.section("rope_parameters").items("mrope_section", int, _MROPE_SECTIONS)
    return {"rope.dimension_sections": [*sections, 0, 0, 0][:4]}


_DEFAULTS = {"rope_theta": 500000.0, "max_position_embeddings": 128000}
_GGUF = GgufSpec(
    architecture="qwen3vl",
    settings={"num_deepstack_layers": ("n_deepstack_layers", int)},
    read_settings=_read_settings,
    write_settings=_write_settings,
)

FAMILIES = [
    Family(
        name="Qwen3-VL",
        model_type="qwen3_vl_text",
        build=build,
        huggingface=HuggingFaceSpec(
            wrappers=("qwen3_vl",), defaults=_DEFAULTS | {"head_dim": 128}, fix_config=_fix_config
        ),
        gguf=_GGUF,
    ),
    Family(
        name="Qwen3-VL-MoE",
        model_type="qwen3_vl_moe_text",
        build=build,
        huggingface=HuggingFaceSpec(
            wrappers=("qwen3_vl_moe",),
            defaults=_DEFAULTS,
            fix_config=_fix_config,
            fix_tensors=_transpose_experts,
        ),
        gguf=replace(_GGUF, architecture="qwen3vlmoe"),
    ),
]
