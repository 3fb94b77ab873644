"""Writes a checkpoint in llama.cpp's conventions, with the gguf package."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families import family_of
from octavo.model.families.family import Family
from octavo.model.formats import rope_order
from octavo.model.formats.expert_stacks import stacked
from octavo.model.formats.gguf import keys
from octavo.model.formats.gguf.vocabulary import vocabulary_keys
from octavo.model.plan import Plan
from octavo.model.plan.ops import Norm
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes

_DOWN = re.compile(r"blk\.[0-9]+\.ffn_down(\.0)?\.weight")
_ROWS_AT_A_TIME = 256


def write(
    checkpoint: Checkpoint, plan: Plan, name: str, path: Path, report: Callable[[int, int], object]
) -> None:
    """Writes the file, and tells `report` the bytes of weights written so far and their total."""
    family = family_of(checkpoint.config)
    spec = family.gguf
    architecture = architecture_of(checkpoint)
    tensors = checkpoint.tensors
    if spec.interleaves_rope:
        tensors = rope_order.reordered(tensors, checkpoint.config, interleave=True)
    tensors = spec.write_tensors(tensors, checkpoint.config)
    for key, tensor in tensors.items():
        if any(re.search(pattern, key) for pattern in spec.unwritable_tensors):
            cause = f"unsupported: GGUF cannot state {tensor.name}, since llama.cpp's {architecture} lacks it"
            raise ModelError(checkpoint.source, cause)
    hparams = {
        **_usual_hparams(checkpoint, plan, family),
        **_per_layer_hparams(checkpoint.config, family),
        **spec.write_settings(checkpoint.config, plan),
        **_readout_hparams(checkpoint, plan),
    }
    if plan.embedding_head and "dense_2_feat_in" not in hparams:  # llama.cpp would not apply them
        raise ModelError(checkpoint.source, "unsupported: GGUF cannot state its Dense modules")
    metadata = {
        "general.type": "model",
        "general.name": name,
        "general.quantization_version": 2,
        **{f"{architecture}.{key}": value for key, value in hparams.items()},
        **_sampling_keys(checkpoint.sampling_defaults),
        keys.SUPPRESS_TOKENS: checkpoint.sampling_defaults.items("suppress_tokens", int, []),
        **vocabulary_keys(checkpoint.vocabulary),
    }
    if token_types := tensors.get("token_types.weight"):
        metadata["tokenizer.ggml.token_type_count"] = token_types.rows  # llama.cpp sizes that table by it
    write_container(path, architecture, metadata, tensors, report)


def write_container(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: dict[str, Tensor],
    report: Callable[[int, int], object],
) -> None:
    """Writes keys and tensors as they are. A key whose value is None or empty is left out."""
    stacks = stacked(tensors)
    writer = gguf.GGUFWriter(path, architecture)
    try:
        for key, value in metadata.items():
            if value is not None and value != []:
                is_unsigned = type(value) is int and key != "general.sampling.top_k"
                kind = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
                if isinstance(value, bytes):  # as an array of UINT8, and not as a string
                    kind = gguf.GGUFValueType.ARRAY
                writer.add_key_value(key, value, kind)
        for key, (shape, stack) in stacks.items():
            stored = gguf.GGMLQuantizationType[stack[0].type.name]
            writer.add_tensor_info(key, shape, np.dtype(np.float32), len(stack) * stack[0].nbytes, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        total = sum(tensor.nbytes for tensor in tensors.values())
        done = 0
        for _, stack in stacks.values():
            data = _read_stack(stack)
            writer.write_tensor_data(data)
            done += data.nbytes
            report(done, total)
    finally:
        writer.close()


def architecture_of(checkpoint: Checkpoint) -> str:
    """Chooses the architecture that llama.cpp knows a model by, and refuses a model that it does not know."""
    family = family_of(checkpoint.config)
    variant = next((name for name, fits in family.gguf.variants.items() if fits(checkpoint.config)), None)
    architecture = variant or family.gguf.architecture
    if architecture is None:
        cause = f"unsupported: GGUF has no architecture for {family.name}; serve it with --quantization"
        raise ModelError(checkpoint.source, cause)
    return architecture


def _read_stack(stack: list[Tensor]) -> Bytes:
    """Reads tensors of one shape and type end to end. Only a few rows at a time are in float32."""
    rows = stack[0].rows
    data = np.empty((len(stack), rows, stack[0].nbytes // rows), np.uint8)
    for tensor, target in zip(stack, data, strict=True):
        step = rows if tensor.indivisible else _ROWS_AT_A_TIME
        for start in range(0, rows, step):
            target[start : start + step] = tensor.read(start, min(start + step, rows))
    return data


def _usual_hparams(checkpoint: Checkpoint, plan: Plan, family: Family) -> dict[str, Any]:
    """Gives the keys that state a setting each, in the file's order. One that is None is not written.

    What a configuration may leave out is taken from the model, since llama.cpp's defaults differ.
    """
    config = checkpoint.config
    attentions = plan.attentions()
    windows = [op.window for op in attentions]
    norm = next(op for op in plan.ops if isinstance(op, Norm))
    if "intermediate_size" not in config:
        downs = (tensor for name, tensor in checkpoint.tensors.items() if _DOWN.fullmatch(name))
        config = config.updated({"intermediate_size": next((down.columns for down in downs), None)})
    if attentions:
        first = attentions[0]
        config = config.updated({"head_dim": first.head_size, "num_key_value_heads": first.kv_heads})
    config = config.updated(
        {
            "sliding_window": max(filter(None, windows), default=None),
            "layer_norm_eps" if norm.centered else "rms_norm_eps": norm.eps,
        }
    )
    rope = config.section("rope_parameters")
    rope_type = rope.text("rope_type", "default")
    is_mixed = any(windows) and not all(windows)
    return {
        **translated(config, {**keys.SETTINGS, **family.gguf.settings}),
        **translated(rope, keys.ROPE),
        "attention.value_length": config.values.get("head_dim"),
        "rope.scaling.type": None if rope_type == "default" else rope_type,
        "attention.rope_pattern": None,  # holds the key's place, for a family that states it
        "attention.sliding_window_pattern": [window is not None for window in windows] if is_mixed else None,
    }


def _per_layer_hparams(config: Config, family: Family) -> dict[str, Any]:
    """Gives a list for each setting that differs from layer to layer."""
    layers = [config.for_layer(layer) for layer in range(config.size("num_hidden_layers"))]
    hparams = {}
    for setting, (key, kind) in {**keys.SETTINGS, **family.gguf.settings}.items():
        if setting in family.per_layer_settings and all(setting in layer for layer in layers):
            entries = [kind(layer.values[setting]) for layer in layers]
            if len(set(entries)) > 1:
                hparams[key] = entries
    return hparams


def translated(config: Config, table: Mapping[str, tuple[str, type]]) -> dict[str, Any]:
    return {
        key: kind(config.values[setting]) if setting in config else None
        for setting, (key, kind) in table.items()
    }


def _readout_hparams(checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
    readout = checkpoint.readout
    pooling_types = {pooling: number for number, pooling in keys.POOLINGS.items()}
    ranks = plan.causal and plan.label_head is not None
    return {
        "attention.causal": None if plan.causal else False,
        "pooling_type": keys.RANK_POOLING if ranks else pooling_types.get(readout.pooling or ""),
        "classifier.output_labels": list(readout.labels) if "cls.output.weight" in checkpoint else None,
        # llama.cpp has no keys for these, and passes over ours.
        "octavo.generates": False if plan.causal and not plan.generates else None,
        "octavo.normalized": None if readout.normalized else False,
        "octavo.squash": readout.score_activation,
        "octavo.max_seq_length": readout.max_seq_length if readout.pooling or not plan.generates else None,
    }


def _sampling_keys(defaults: Config) -> dict[str, Any]:
    stated = {key: defaults.values[setting] for setting, key in keys.SAMPLING.items() if setting in defaults}
    return {
        f"general.sampling.{key}": value if key == "top_k" else float(value) for key, value in stated.items()
    }
