"""A checkpoint in llama.cpp's conventions, written with the gguf package."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from octavo.model.formats import rope_order
from octavo.model.formats.gguf import keys as gguf_keys
from octavo.model.plan import Plan
from octavo.model.plan.ops import Activation, Experts, Norm, Rotary
from octavo.model.tokenizer.vocabulary import PieceTable, Vocabulary
from octavo.model.weights.checkpoint import Checkpoint
from octavo.model.weights.tensor import Tensor

_EXPERT = re.compile(r"(.*)\.([0-9]+)\.weight")
_ROWS_AT_A_TIME = 256


def write(
    checkpoint: Checkpoint, plan: Plan, name: str, path: Path, report: Callable[[int, int], object]
) -> None:
    family = checkpoint.config.text("model_type")
    architecture, tensors = gguf_keys.ARCHITECTURES.get(family, family), checkpoint.tensors
    if architecture in gguf_keys.INTERLEAVED_ROPE:
        tensors = rope_order.reordered(tensors, checkpoint.config, interleave=True)
    keys = {"general.type": "model", "general.name": name, "general.quantization_version": 2}
    keys |= {f"{architecture}.{key}": value for key, value in _settings(checkpoint, plan).items()}
    for ours, key in gguf_keys.SAMPLING.items():
        if (value := checkpoint.sampling_defaults.values.get(ours)) is not None:
            keys[f"general.sampling.{key}"] = value if ours == "top_k" else float(value)
    keys |= _tokenizer(checkpoint.vocabulary)

    writer, stacks = gguf.GGUFWriter(path, architecture), _stacks(tensors)
    try:
        for key, value in keys.items():
            if value is not None and value != []:
                unsigned = type(value) is int and key != "general.sampling.top_k"
                kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for key, stack in stacks.items():
            shape = (len(stack), *stack[0].shape) if "_exps" in key else stack[0].shape
            stored = gguf.GGMLQuantizationType[stack[0].type.name]
            writer.add_tensor_info(key, shape, np.dtype(np.float32), len(stack) * stack[0].nbytes, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done, total = 0, sum(tensor.nbytes for tensor in tensors.values())
        for stack in stacks.values():
            data = np.concatenate([rows for tensor in stack for rows in _pieces(tensor)])
            writer.write_tensor_data(data)
            report(done := done + data.nbytes, total)
    finally:
        writer.close()


def _pieces(tensor: Tensor) -> list[Any]:
    step = tensor.rows if tensor.indivisible else _ROWS_AT_A_TIME
    return [tensor.read(start, min(start + step, tensor.rows)) for start in range(0, tensor.rows, step)]


def _stacks(tensors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
    """The experts of one projection are one tensor in the file."""
    stacks: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors.items():
        expert = _EXPERT.fullmatch(name)
        stacks.setdefault(f"{expert[1]}_exps.weight" if expert else name, {})[
            int(expert[2]) if expert else 0
        ] = tensor
    return {name: [stack[number] for number in sorted(stack)] for name, stack in stacks.items()}


def _settings(checkpoint: Checkpoint, plan: Plan) -> dict[str, Any]:
    """What a configuration may leave out is taken from the plan, since llama.cpp's defaults differ."""
    config, rope = checkpoint.config, checkpoint.config.section("rope_parameters")
    attentions, norm = (
        plan.attentions(),
        next(op for op in plan.ops if isinstance(op, Norm)),
    )
    first, windows = attentions[0], [op.window for op in attentions]
    widths = (
        op.gates[0].rows if isinstance(op, Experts) else op.x.width
        for op in plan.ops
        if isinstance(op, Activation | Experts)
    )
    values = {
        "intermediate_size": next(widths),
        **{key: v for key, v in config.values.items() if v is not None},
    }
    values |= {
        "head_dim": first.head_size,
        "num_key_value_heads": first.kv_heads,
        "sliding_window": max(w or 0 for w in windows) or None,
    }
    if config.text("model_type") == "granite":
        values["attention_multiplier"] = first.scale
        values.setdefault("logits_scaling", 1.0)
    values["layer_norm_eps" if norm.centered else "rms_norm_eps"] = norm.eps
    keys = {
        key: kind(values[ours])
        for ours, (key, kind) in gguf_keys.SETTINGS.items()
        if values.get(ours) is not None
    }
    keys |= {key: kind(rope.values[ours]) for ours, (key, kind) in gguf_keys.ROPE.items() if ours in rope}
    keys["attention.value_length"] = first.head_size
    if (scaling := rope.text("rope_type", "default")) != "default":
        keys["rope.scaling.type"] = scaling
    if config.text("model_type") == "smollm3":
        rotated = {op.out for op in plan.ops if isinstance(op, Rotary)}
        keys["attention.rope_pattern"] = [op.q in rotated for op in attentions]
    if any(windows) and not all(windows):
        keys["attention.sliding_window_pattern"] = [window is not None for window in windows]
    if config.text("model_type") == "gemma3_text":
        keys["rope.freq_base_swa"] = float(
            config.section("local_rope_parameters").number("rope_theta", 10000.0)
        )
    keys["attention.causal"] = None if plan.causal else False
    keys["pooling_type"] = {name: n for n, name in gguf_keys.POOLINGS.items()}.get(
        checkpoint.readout.pooling or ""
    )
    keys["classifier.output_labels"] = (
        list(checkpoint.readout.labels) if "cls.output.weight" in checkpoint else None
    )
    # llama.cpp has no keys for these, and passes over ours.
    keys["octavo.generates"] = False if plan.causal and not plan.generates else None
    keys["octavo.normalized"], keys["octavo.squash"] = (
        None if checkpoint.readout.normalized else False,
        checkpoint.readout.squash,
    )
    return keys


def _tokenizer(vocabulary: Vocabulary) -> dict[str, Any]:
    table = vocabulary.definition
    assert isinstance(table, PieceTable)
    ids = {piece: token for token, piece in enumerate(table.pieces)}
    roles = {role: ids.get(vocabulary.roles.get(ours, "")) for ours, role in gguf_keys.ROLES.items()}
    roles["bos"] = next(
        (token for token in (roles["cls"], roles["bos"], vocabulary.bos) if token is not None), None
    )
    other_ends = sorted(token for token in vocabulary.end_tokens if token != roles["eos"])
    roles |= zip(("eot", "eom"), other_ends, strict=False)
    keys: dict[str, Any] = {f"{role}_token_id": token for role, token in roles.items()}
    keys |= {
        "model": table.algorithm,
        "pre": table.pre_tokenizer,
        "tokens": table.pieces,
        "merges": table.merges,
    }
    keys |= {
        "token_type": list(map(int, table.types)),
        "add_bos_token": vocabulary.add_bos,
        "add_eos_token": vocabulary.add_eos,
        "normalizer.strip_accents": table.strip_accents,
        "normalizer.nfc": table.nfc or None,
    }
    if table.algorithm == "llama":
        keys |= {"scores": table.scores, "add_space_prefix": table.add_space_prefix}
    if table.algorithm == "bert":
        keys |= {"token_type_count": 2, "normalizer.lowercase": table.lowercase, "add_bos_token": True}
    templates = {
        "tokenizer.chat_template" + ("" if name == "default" else f".{name}"): text
        for name, text in vocabulary.chat_templates.items()
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | templates | {gguf_keys.MORE_END_TOKENS: other_ends[2:]}
