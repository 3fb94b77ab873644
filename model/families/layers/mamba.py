"""The Mamba-2 layer, and how transformers and GGUF store it. Its settings are spelt as Granite's are."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families.layers import LayerBuilder
from octavo.model.families.layers.recurrent import causal_conv
from octavo.model.plan.ops import Buffer, MambaScan, MambaSizes
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

GGUF_SETTINGS: dict[str, tuple[str, type]] = {
    "mamba_d_conv": ("ssm.conv_kernel", int),
    "mamba_d_state": ("ssm.state_size", int),
    "mamba_n_groups": ("ssm.group_count", int),
    "mamba_n_heads": ("ssm.time_step_rank", int),
}
_TENSOR_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
_OLDER_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_BIASES_UNKNOWN_TO_LLAMA_CPP = ("ssm_in.bias", "ssm_out.bias", "_shexp.bias", "latent_down.bias")
_MAX_LAYERS = 4096  # a damaged count must not become a list


def mixer(layers: LayerBuilder, x: Buffer, layer: int) -> Buffer:
    """Applies a Mamba-2 layer, from the projection in to the one out."""
    checkpoint = layers.checkpoint
    config = checkpoint.config
    ops = layers.ops
    name = f"blk.{layer}.ssm"
    sizes = sizes_of(config)
    widths = [sizes.inner_width, sizes.xbc_width, sizes.heads]
    gate, xbc, dt = layers.fused_linears(x, f"{name}_in", widths)
    if config.flag("mamba_conv_bias", False):  # a GGUF has no such key
        checkpoint.require(f"{name}_conv1d.bias")
    xbc = causal_conv(ops, checkpoint, xbc, f"{name}_conv1d", config.size("mamba_d_conv"), silu=True)
    min_step, max_step = _step_limits(config)
    scan = MambaScan(
        out=ops.like(gate, "mamba_scan"),
        xbc=xbc,
        dt=dt,
        dt_bias=checkpoint.tensor(f"{name}_dt.bias", sizes.heads),
        a=_flattened(checkpoint, f"{name}_a", sizes.heads, 1),
        d=_flattened(checkpoint, f"{name}_d", sizes.heads, 1),
        sizes=sizes,
        min_step=min_step,
        max_step=max_step,
    )
    gated = ops.activation("silu", gate, ops.append(scan))
    # The gate comes before the norm, and each group is normalized alone, as in mamba_ssm and llama.cpp.
    # A norm over the whole row, which some ports have, agrees with them only for a single group.
    group_width = sizes.inner_width // sizes.groups
    weight = _flattened(checkpoint, f"{name}_norm.weight", sizes.groups, group_width)
    normed = ops.norm(gated, weight, None, layers.eps, size=group_width)
    return layers.linear(normed, f"{name}_out", layers.width)


def sizes_of(config: Config) -> MambaSizes:
    sizes = MambaSizes(
        heads=config.size("mamba_n_heads"),
        head_size=config.size("mamba_d_head"),
        state_size=config.size("mamba_d_state"),
        groups=config.size("mamba_n_groups"),
    )
    if sizes.heads % sizes.groups:
        cause = f"damaged: {sizes.heads} Mamba heads do not divide into {sizes.groups} groups"
        raise ModelError(config.source, cause)
    return sizes


def layer_types(config: Config, others: tuple[str, ...] = ()) -> list[str]:
    """Gives each layer's type: `linear_attention`, which is Mamba, `full_attention`, or one of `others`."""
    types = [_OLDER_LAYER_TYPES.get(each, each) for each in config.items("layer_types", str)]
    if unknown := set(types) - {"linear_attention", "full_attention", *others}:
        raise ModelError(config.source, f"unsupported layer type {min(unknown)}")
    if len(types) != (count := config.size("num_hidden_layers")):
        raise ModelError(config.source, f"damaged: it has {count} layers, but the types of {len(types)}")
    return types


def layer_count(config: Config) -> int:
    if (count := config.size("num_hidden_layers")) > _MAX_LAYERS:
        raise ModelError(config.source, f"unsupported: it has {count:,} layers")
    return count


def _step_limits(config: Config) -> tuple[float, float]:
    """Reads the range that a time step is clamped to, which is normally from 0 to infinity.

    `time_step_min` and `time_step_max` are for initializing `dt_bias`. The publishers' code and llama.cpp do
    not clamp to them. Some versions of transformers make the first a floor for Nemotron-H, which is a bug.
    """
    if "time_step_limit" not in config:
        return 0.0, math.inf
    limits = config.values["time_step_limit"]
    if isinstance(limits, list) and len(limits) == 2:
        # JSON has no infinity, so transformers 5 writes an object for it.
        least, most = (math.inf if each == {"__float__": "Infinity"} else each for each in limits)
        are_numbers = {type(least), type(most)} <= {int, float}
        if are_numbers and 0 <= least <= most and least < 1e38:
            return float(least), float(most) if most < 1e38 else math.inf
    cause = f"damaged: time_step_limit must be a least and a greatest step, not {limits!r:.60}"
    raise ModelError(config.source, cause)


def _flattened(checkpoint: Checkpoint, name: str, rows: int, columns: int) -> Tensor:
    """Gives a vector that is stored as a matrix. llama-quantize drops the axis of a single row."""
    checkpoint.require(name)
    has_lost_axis = rows == 1 and len(checkpoint.tensors[name].shape) == 1
    tensor = checkpoint.tensor(name, columns) if has_lost_axis else checkpoint.tensor(name, rows, columns)
    return Tensor.from_array(tensor.name, tensor.values().ravel())


def tensor_names(module: str) -> dict[str, str]:
    """Maps the names of the tensors within transformers' `module` to GGUF's."""
    return {f"{module}.{part}": name for part, name in _TENSOR_NAMES.items()}


def fix_tensors(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Does what llama.cpp's converter does. A tensor of the wrong size is left for the builder to refuse."""
    fixed = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".ssm_conv1d.weight"):  # from [channels, 1, taps]
            fixed[name] = replace(tensor, shape=(tensor.rows, tensor.columns))
        elif name.endswith(".ssm_a"):
            fixed[name] = Tensor.from_array(tensor.name, -np.exp(tensor.values()).reshape(-1, 1))
        elif name.endswith(".ssm_d"):
            fixed[name] = Tensor.from_array(tensor.name, tensor.values().reshape(-1, 1))
        elif name.endswith(".ssm_norm.weight") and tensor.columns % (groups := sizes_of(config).groups) == 0:
            fixed[name] = Tensor.from_array(tensor.name, tensor.values().reshape(groups, -1))
    return fixed


def read_settings(keys: Config) -> dict[str, Any]:
    """Reads the size of a head, for which GGUF has no key."""
    return {"mamba_d_head": keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank")}


def write_settings(config: Config, types: list[str]) -> dict[str, Any]:
    """States the inner width, and marks each layer that is not attention by giving it no KV heads."""
    kv_heads = []
    for layer, kind in enumerate(types):
        own = config.for_layer(layer)
        has_heads = kind == "full_attention"
        kv_heads.append(own.size("num_key_value_heads", own.size("num_attention_heads")) if has_heads else 0)
    return {"ssm.inner_size": sizes_of(config).inner_width, "attention.head_count_kv": kv_heads}


def layers_with(config: Config, setting: str) -> list[bool]:
    """Says of each layer whether a GGUF gives it some of `setting`, such as KV heads."""
    return [config.for_layer(layer).values.get(setting) != 0 for layer in range(layer_count(config))]


def check_biases(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Refuses to write a bias that llama.cpp has no place for, or to leave out the one that it needs."""
    for name, tensor in tensors.items():
        if name.endswith(_BIASES_UNKNOWN_TO_LLAMA_CPP):
            raise ModelError(config.source, f"unsupported: GGUF cannot state the bias {tensor.name}")
        if name.endswith("ssm_conv1d.weight") and name.replace(".weight", ".bias") not in tensors:
            raise ModelError(config.source, "unsupported: GGUF cannot state a convolution with no bias")
    return tensors
