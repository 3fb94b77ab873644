"""Saves a model as GGUF, with each weight in the type that its plan gives it."""

import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families import build_plan
from octavo.model.families.rope import read_rope, yarn_factor, yarn_magnitude
from octavo.model.formats.files import opened
from octavo.model.formats.gguf import container as gguf_file
from octavo.model.formats.gguf import reader as gguf
from octavo.model.formats.gguf import writer as gguf_writer
from octavo.model.loader import Model
from octavo.model.plan import Plan
from octavo.model.plan.ops import Op, Rope, Rotary
from octavo.model.tokenizer.flattening import as_piece_table
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32

_FLOAT32_TABLES = (
    "position_embd.weight",
    "token_types.weight",
)  # llama.cpp needs that, as it does of vectors


def export(model: Model, path: Path, report: Callable[[int, int], object]) -> None:
    """The file appears whole or not at all. `report` is told the bytes written so far, and the total."""
    source = model.checkpoint
    _check_replaceable(path, source.source)
    types = {tensor.name: tensor.type for tensor in model.plan.tensors()}
    tensors = {
        name: tensor.converted(
            F32 if len(tensor.shape) == 1 or name in _FLOAT32_TABLES else types.get(tensor.name, F32)
        )
        for name, tensor in source.tensors.items()
    }
    table = as_piece_table(source.vocabulary, model.plan.vocab_size)
    vocabulary = replace(
        source.vocabulary,
        definition=table,
        add_bos=model.tokenizer.adds_bos,
        end_tokens=model.tokenizer.end_tokens,
    )
    checkpoint = _with_rope_as_in_gguf(replace(source, tensors=tensors, vocabulary=vocabulary), model.plan)

    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        gguf_writer.write(checkpoint, model.plan, model.name, partial, report)
        _check_same(build_plan(source), build_plan(gguf.read(partial, None)), source)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise ModelError(path, f"cannot be written: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _check_replaceable(path: Path, source: Path) -> None:
    if os.path.lexists(path):
        with opened(path) as file:
            is_whole_gguf = file.read(4) == gguf_file.MAGIC and not gguf_file.PART_NAME.fullmatch(path.name)
        if path.samefile(source):
            raise ModelError(path, "is the model itself; write to another file")
        if not is_whole_gguf:
            raise ModelError(path, "exists, and is not a whole GGUF file; write to another file")


def _with_rope_as_in_gguf(checkpoint: Checkpoint, plan: Plan) -> Checkpoint:
    """GGUF holds llama3's and LongRoPE's factors as tensors, and a magnitude as a factor on the usual one."""
    if not any(isinstance(op, Rotary) for op in plan.ops):
        return checkpoint
    head_size = plan.attentions()[0].head_size
    rope = read_rope(checkpoint, head_size)
    pairs = len(rope.frequencies)
    settings = checkpoint.config.section("rope_parameters")
    tensors = dict(checkpoint.tensors)
    changes: dict[str, object] = {"rotary_dim": 2 * pairs}
    match settings.text("rope_type", "default"):
        case "llama3":
            plain = settings.number("rope_theta", 10000.0) ** (np.arange(pairs) / -pairs)
            tensors["rope_freqs.weight"] = Tensor.of(
                "rope_freqs", np.array(plain / rope.frequencies, np.float32)
            )
            changes |= {"rope_type": "default", "factor": None}
        case "longrope":
            changes["magnitude_factor"] = rope.magnitude
            for length in ("short", "long"):
                if f"{length}_factor" in settings:
                    factors = np.array(settings.numbers(f"{length}_factor", pairs), np.float32)
                    tensors[f"rope_factors_{length}.weight"] = Tensor.of(length, factors)
        case "yarn":
            factor = yarn_factor(checkpoint.config, settings)
            changes |= {"factor": factor, "magnitude_factor": rope.magnitude / yarn_magnitude(factor)}
    values = {**checkpoint.config.values, "rope_parameters": {**settings.values, **changes}}
    return replace(checkpoint, config=Config(checkpoint.config.source, values), tensors=tensors)


def _check_same(ours: Plan, written: Plan, source: Checkpoint) -> None:
    """GGUF has no key for some settings. A file that would compute something else is not kept."""

    def constants(op: Op) -> list[float]:
        numbers = [float(value or 0) for value in vars(op).values() if isinstance(value, int | float | None)]
        ropes = (value for value in vars(op).values() if isinstance(value, Rope))
        return numbers + [number for rope in ropes for number in (rope.magnitude, *rope.frequencies)]

    for a, b in zip(ours.ops, written.ops, strict=False):
        same_kind = type(a) is type(b) and getattr(a, "function", None) == getattr(b, "function", None)
        if not same_kind or not np.allclose(constants(a), constants(b), rtol=1e-5, atol=0):
            raise ModelError(
                source.source, f"unsupported: GGUF cannot state the settings of its {type(a).__name__} op"
            )
