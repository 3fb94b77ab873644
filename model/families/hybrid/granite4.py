"""Granite 4: a Granite in which any layer may have Mamba-2 in place of attention, and RoPE is optional.

The models without an H in their names have no Mamba layer, and the smaller ones have no experts.
"""

from dataclasses import replace
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families.decoders import granite
from octavo.model.families.family import Family
from octavo.model.families.layers import mamba
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    mamba_layers = _mamba_layers(config)
    if mamba_layers and (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(config.source, f"unsupported activation {activation} in a Mamba layer")
    return granite.build(checkpoint, dict.fromkeys(mamba_layers, mamba.mixer))


def _mamba_layers(config: Config) -> list[int]:
    return [layer for layer, kind in enumerate(mamba.layer_types(config)) if kind == "linear_attention"]


def _fix_config(config: Config) -> dict[str, Any]:
    inner_width = config.size("mamba_expand") * config.size("hidden_size")
    changes: dict[str, Any] = {
        "mamba_d_head": inner_width // config.size("mamba_n_heads"),  # which config.json may give as "auto"
        "uses_rope": config.text("position_embedding_type", "nope") == "rope",
    }
    if "layer_types" not in config:
        changes["layer_types"] = ["linear_attention"] * mamba.layer_count(config)
    if not config.optional_size("num_experts"):
        changes["intermediate_size"] = config.size("shared_intermediate_size")
    return changes


def _fix_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    return mamba.fix_tensors(granite.fix_tensors(tensors, config), config)


def _is_granite(config: Config) -> bool:
    return not _mamba_layers(config) and not config.optional_size("num_experts")


def _is_granitemoe(config: Config) -> bool:
    return not _mamba_layers(config) and not _is_granite(config)


def _read_settings(config: Config, keys: Config) -> dict[str, Any]:
    has_heads = mamba.layers_with(config, "num_key_value_heads")
    return {
        **granite.read_settings(config, keys),
        **mamba.read_settings(keys),
        "layer_types": ["full_attention" if each else "linear_attention" for each in has_heads],
        "num_key_value_heads": config.optional_size("num_key_value_heads"),
    }


def _write_settings(config: Config, plan: Plan) -> dict[str, Any]:
    # llama.cpp's `granitemoe` always has RoPE, and its `granitehybrid` aborts with no Mamba layer.
    if _is_granitemoe(config) and not config.flag("uses_rope", True):
        cause = "unsupported: GGUF cannot state a Granite with experts and neither RoPE nor Mamba"
        raise ModelError(config.source, cause)
    if _mamba_layers(config) and mamba.sizes_of(config).inner_width != 2 * config.size("hidden_size"):
        cause = "unsupported: GGUF cannot state a mamba_expand other than 2 for this family"
        raise ModelError(config.source, cause)
    return granite.write_settings(config, plan) | mamba.write_settings(config, mamba.layer_types(config))


FAMILIES = [
    Family(
        name="Granite 4",
        model_type="granitemoehybrid",
        build=build,
        per_layer_settings=("num_key_value_heads",),
        huggingface=replace(
            granite.WITH_EXPERTS,
            spellings={"layers_block_type": "layer_types"},
            defaults={
                **granite.WITH_EXPERTS.defaults,
                "shared_intermediate_size": 1024,
                "mamba_n_heads": 128,
                "mamba_n_groups": 1,
                "mamba_d_state": 256,
                "mamba_d_conv": 4,
                "mamba_conv_bias": True,
                "mamba_expand": 2,
            },
            fix_config=_fix_config,
            tensor_names={**granite.WITH_EXPERTS.tensor_names, **mamba.tensor_names("mamba")},
            fix_tensors=_fix_tensors,
        ),
        gguf=replace(
            granite.GGUF,
            architecture="granitehybrid",
            variants={"granite": _is_granite, "granitemoe": _is_granitemoe},
            settings={**granite.GGUF.settings, **mamba.GGUF_SETTINGS},
            read_settings=_read_settings,
            write_settings=_write_settings,
            write_tensors=mamba.check_biases,
        ),
    )
]
