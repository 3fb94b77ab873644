"""Writes a checkpoint in llama.cpp's conventions, with the gguf package."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from octavo.model.families import family_of
from octavo.model.families.family import Family
from octavo.model.formats import rope_order
from octavo.model.formats.gguf import keys
from octavo.model.formats.gguf.vocabulary import vocabulary_keys
from octavo.model.plan import Plan
from octavo.model.plan.ops import Activation, Experts, Norm
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes

_EXPERT = re.compile(r"(.*)\.([0-9]+)\.weight")
_ROWS_AT_A_TIME = 256


def write(
    checkpoint: Checkpoint, plan: Plan, name: str, path: Path, report: Callable[[int, int], object]
) -> None:
    """Writes the file, and tells `report` the bytes of weights written so far and their total."""
    family = family_of(checkpoint.config)
    spec = family.gguf
    tensors = checkpoint.tensors
    if spec.interleaves_rope:
        tensors = rope_order.reordered(tensors, checkpoint.config, interleave=True)
    hparams = {
        **_usual_hparams(checkpoint.config, plan),
        **_per_layer_hparams(checkpoint.config, family),
        **spec.write_settings(checkpoint.config, plan),
        **_readout_hparams(checkpoint, plan),
    }
    metadata = {
        "general.type": "model",
        "general.name": name,
        "general.quantization_version": 2,
        **{f"{spec.architecture}.{key}": value for key, value in hparams.items()},
        **_sampling_keys(checkpoint.sampling_defaults),
        **vocabulary_keys(checkpoint.vocabulary),
    }
    if token_types := tensors.get("token_types.weight"):
        metadata["tokenizer.ggml.token_type_count"] = token_types.rows  # llama.cpp sizes that table by it
    stacks = _stacks(tensors)

    writer = gguf.GGUFWriter(path, spec.architecture)
    try:
        for key, value in metadata.items():
            if value is not None and value != []:
                is_unsigned = type(value) is int and key != "general.sampling.top_k"
                kind = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
                if isinstance(value, bytes):  # as an array of UINT8, and not as a string
                    kind = gguf.GGUFValueType.ARRAY
                writer.add_key_value(key, value, kind)
        for key, stack in stacks.items():
            shape = (len(stack), *stack[0].shape) if "_exps" in key else stack[0].shape
            stored = gguf.GGMLQuantizationType[stack[0].type.name]
            writer.add_tensor_info(key, shape, np.dtype(np.float32), len(stack) * stack[0].nbytes, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        total = sum(tensor.nbytes for tensor in tensors.values())
        done = 0
        for stack in stacks.values():
            data = np.concatenate([rows for tensor in stack for rows in _read_in_chunks(tensor)])
            writer.write_tensor_data(data)
            done += data.nbytes
            report(done, total)
    finally:
        writer.close()


def _read_in_chunks(tensor: Tensor) -> list[Bytes]:
    step = tensor.rows if tensor.indivisible else _ROWS_AT_A_TIME
    return [tensor.read(start, min(start + step, tensor.rows)) for start in range(0, tensor.rows, step)]


def _stacks(tensors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    """Groups the tensors as the file holds them, where the experts of one projection are one tensor."""
    stacks: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors.items():
        if expert := _EXPERT.fullmatch(name):
            stacks.setdefault(f"{expert[1]}_exps.weight", {})[int(expert[2])] = tensor
        else:
            stacks[name] = {0: tensor}
    return {name: [stack[number] for number in sorted(stack)] for name, stack in stacks.items()}


def _usual_hparams(config: Config, plan: Plan) -> dict[str, Any]:
    """Gives the keys that all families share, in the file's order. One that is None is not written.

    What a configuration may leave out is taken from the plan, since llama.cpp's defaults differ.
    """
    attentions = plan.attentions()
    windows = [op.window for op in attentions]
    norm = next(op for op in plan.ops if isinstance(op, Norm))
    mlp = next(op for op in plan.ops if isinstance(op, Activation | Experts))
    if "intermediate_size" not in config:
        width = mlp.gates[0].rows if isinstance(mlp, Experts) else mlp.x.width
        config = config.updated({"intermediate_size": width})
    config = config.updated(
        {
            "head_dim": attentions[0].head_size,
            "num_key_value_heads": attentions[0].kv_heads,
            "sliding_window": max(window or 0 for window in windows) or None,
            "layer_norm_eps" if norm.centered else "rms_norm_eps": norm.eps,
        }
    )
    rope = config.section("rope_parameters")
    rope_type = rope.text("rope_type", "default")
    is_mixed = any(windows) and not all(windows)
    return {
        **_translated(config, keys.SETTINGS),
        **_translated(rope, keys.ROPE),
        "attention.value_length": attentions[0].head_size,
        "rope.scaling.type": None if rope_type == "default" else rope_type,
        "attention.rope_pattern": None,  # holds the key's place, for a family that states it
        "attention.sliding_window_pattern": [window is not None for window in windows] if is_mixed else None,
    }


def _per_layer_hparams(config: Config, family: Family) -> dict[str, Any]:
    """Gives a list for each setting that differs from layer to layer."""
    layers = [config.for_layer(layer) for layer in range(config.size("num_hidden_layers"))]
    hparams = {}
    for setting, (key, kind) in keys.SETTINGS.items():
        if setting in family.per_layer_settings and all(setting in layer for layer in layers):
            entries = [kind(layer.values[setting]) for layer in layers]
            if len(set(entries)) > 1:
                hparams[key] = entries
    return hparams


def _translated(config: Config, table: dict[str, tuple[str, type]]) -> dict[str, Any]:
    return {
        key: kind(config.values[setting]) if setting in config else None
        for setting, (key, kind) in table.items()
    }


def _readout_hparams(checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
    readout = checkpoint.readout
    pooling_types = {pooling: number for number, pooling in keys.POOLINGS.items()}
    return {
        "attention.causal": None if plan.causal else False,
        "pooling_type": pooling_types.get(readout.pooling or ""),
        "classifier.output_labels": list(readout.labels) if "cls.output.weight" in checkpoint else None,
        # llama.cpp has no keys for these, and passes over ours.
        "octavo.generates": False if plan.causal and not plan.generates else None,
        "octavo.normalized": None if readout.normalized else False,
        "octavo.squash": readout.score_activation,
    }


def _sampling_keys(defaults: Config) -> dict[str, Any]:
    stated = {key: defaults.values[setting] for setting, key in keys.SAMPLING.items() if setting in defaults}
    return {
        f"general.sampling.{key}": value if key == "top_k" else float(value) for key, value in stated.items()
    }
