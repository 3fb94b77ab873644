"""Saves a model as GGUF, with each weight in the type that its plan gives it."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families import build_plan
from octavo.model.families.rope import read_rope, yarn_factor, yarn_magnitude
from octavo.model.families.towers import build_vision
from octavo.model.formats.files import opened
from octavo.model.formats.gguf import container, mmproj, reader, writer
from octavo.model.plan import Plan
from octavo.model.plan.ops import Rope, Rotary, WeightUse
from octavo.model.tokenizer import Tokenizer
from octavo.model.tokenizer.to_piece_table import as_piece_table
from octavo.model.vision import Vision
from octavo.model.weights.checkpoint import Checkpoint
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F16, F32

_FLOAT32_TABLES = ("position_embd.weight", "token_types.weight")  # llama.cpp needs these in float32
_NEVER_TURNS = 1e30  # llama.cpp's divisor for a pair that RoPE leaves as it is


class LoadedModel(Protocol):
    """What an export needs of the model that the loader returns."""

    @property
    def name(self) -> str: ...
    @property
    def checkpoint(self) -> Checkpoint: ...
    @property
    def plan(self) -> Plan: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def vision(self) -> Vision | None: ...


def export(model: LoadedModel, path: Path, report: Callable[[int, int], object]) -> list[Path]:
    """Writes a GGUF, and an mmproj beside it if the model has its vision tower. It returns their paths.

    Each appears whole or not at all. `report` is told a file's bytes so far, and its total.
    """
    source = replace(model.checkpoint, image_stages=0)
    writer.architecture_of(source)
    _check_replaceable(path, source)
    vocabulary = replace(
        source.vocabulary,
        definition=as_piece_table(source.vocabulary, model.plan.vocab_size),
        add_bos=model.tokenizer.adds_bos,
        end_tokens=model.tokenizer.end_tokens,
    )
    checkpoint = replace(source, tensors=_in_stored_types(source, model.plan), vocabulary=vocabulary)
    checkpoint = _with_rope_as_in_gguf(checkpoint, model.plan)
    tower_path = path.with_name(f"mmproj-{path.name}")
    with _replacing(path) as partial:
        writer.write(checkpoint, model.plan, model.name, partial, report)
        written = reader.read(partial, None)
        _check_same(build_plan(source), build_plan(written), source)
        if not model.plan.causal:
            _check_same_special_tokens(model, written)
        if model.vision:
            written = replace(written, image_stages=model.checkpoint.image_stages)
            _check_same(build_plan(model.checkpoint), build_plan(written), source)
            _export_tower(model.vision, model.name, written, tower_path, report)
    return [path, tower_path] if model.vision else [path]


def _export_tower(
    vision: Vision, name: str, text: Checkpoint, path: Path, report: Callable[[int, int], object]
) -> None:
    """Writes a tower, whose matrices keep at least 8 bits, and checks that it is read back the same."""
    tower = vision.checkpoint
    _check_replaceable(path, tower)
    planned = {
        weight.name: weight.type for op in vision.plan.ops for weight in op.weights_for(WeightUse.MATMUL)
    }
    tensors = {}
    for key, tensor in tower.tensors.items():
        kind = planned.get(tensor.name, F32)
        # llama.cpp transposes some projections as it runs, which it can do only in floats.
        needs_floats = tensor.columns % kind.block_size or (key.startswith("mm.") and not kind.is_float)
        tensors[key] = tensor.converted(F16 if needs_floats else kind)
    with _replacing(path) as partial:
        mmproj.write(replace(tower, tensors=tensors), name, partial, report)
        written = build_vision(mmproj.read(partial, text), vision.max_tokens)
        _check_same(build_vision(tower, vision.max_tokens).plan, written.plan, tower)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path to write to, which takes the place of `path` if all goes well."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise ModelError(path, f"cannot be written: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _check_replaceable(path: Path, source: Checkpoint) -> None:
    if os.path.lexists(path):
        with opened(path) as file:
            is_whole_gguf = file.read(4) == container.MAGIC and not container.PART_NAME.fullmatch(path.name)
        if path.samefile(source.source):
            raise ModelError(path, "is the model itself; write to another file")
        if any(map(path.samefile, source.adapters)):
            raise ModelError(path, "is the adapter itself; write to another file")
        if not is_whole_gguf:
            raise ModelError(path, "exists, and is not a whole GGUF file; write to another file")


def _in_stored_types(checkpoint: Checkpoint, plan: Plan) -> dict[str, Tensor]:
    """Converts each matrix and table to the plan's type. llama.cpp needs all else in float32."""
    matrices = (
        weight
        for op in plan.ops
        for use in WeightUse
        if use is not WeightUse.UNQUANTIZED
        for weight in op.weights_for(use)
    )
    # The parts of a fused matrix have its name. If their types differ, the finest comes last and wins.
    planned = {each.name: each.type for each in sorted(matrices, key=lambda each: each.type.bits_per_weight)}
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        needs_float32 = len(tensor.shape) == 1 or name in _FLOAT32_TABLES
        tensors[name] = tensor.converted(F32 if needs_float32 else planned.get(tensor.name, F32))
    return tensors


def _with_rope_as_in_gguf(checkpoint: Checkpoint, plan: Plan) -> Checkpoint:
    """Restates RoPE with any factors for its pairs as tensors, and its magnitude as a factor on the usual."""
    if not any(isinstance(op, Rotary) for op in plan.ops):
        return checkpoint
    # Layers with a sliding window may have heads of another size, and a RoPE that the family writes.
    attention = min(plan.attentions(), key=lambda op: op.window is not None)
    rope = read_rope(checkpoint, attention.head_size)
    pairs = len(rope.frequencies)
    settings = checkpoint.config.section("rope_parameters")
    tensors = dict(checkpoint.tensors)
    changes: dict[str, object] = {"rotary_dim": 2 * pairs}
    match settings.text("rope_type", "default"):
        case "llama3" | "proportional":
            unscaled = settings.number("rope_theta", 10000.0) ** (np.arange(pairs) / -pairs)
            factors = np.full(pairs, _NEVER_TURNS, np.float32)
            turns = rope.frequencies > 0
            factors[turns] = unscaled[turns] / rope.frequencies[turns]
            tensors["rope_freqs.weight"] = Tensor.from_array("rope_freqs", factors)
            changes |= {"rope_type": "default", "factor": None}
        case "longrope":
            changes["magnitude_factor"] = rope.magnitude
            for length in ("short", "long"):
                if f"{length}_factor" in settings:
                    factors = np.array(settings.numbers(f"{length}_factor", pairs), np.float32)
                    tensors[f"rope_factors_{length}.weight"] = Tensor.from_array(length, factors)
        case "yarn":
            factor = yarn_factor(checkpoint.config, settings)
            changes |= {"factor": factor, "magnitude_factor": rope.magnitude / yarn_magnitude(factor)}
    config = checkpoint.config.updated({"rope_parameters": settings.updated(changes).values})
    return replace(checkpoint, config=config, tensors=tensors)


def _check_same(plan: Plan, written: Plan, source: Checkpoint) -> None:
    """Refuses a file that would compute something else, as it does where GGUF has no key for a setting."""
    for op, written_op in zip_longest(plan.ops, written.ops):
        if type(op) is not type(written_op) or not all(
            _is_close(value, written_op.attributes[name]) for name, value in op.attributes.items()
        ):
            cause = f"unsupported: GGUF cannot state the settings of its {type(op or written_op).__name__} op"
            raise ModelError(source.source, cause)


def _check_same_special_tokens(model: LoadedModel, written: Checkpoint) -> None:
    """Refuses a file that would put other tokens around an encoder's text, or around a classifier's pair."""
    tokenizer = Tokenizer(written.vocabulary, model.plan.vocab_size)
    inputs = [["a"], ["a", "b"]] if "cls.output.weight" in written else [["a"]]
    for texts in inputs:
        ids = model.tokenizer.encode_for_pooling(*texts).ids
        written_ids = tokenizer.encode_for_pooling(*texts).ids
        if ids != written_ids:
            cause = "unsupported: GGUF cannot state the special tokens that its tokenizer puts around a text"
            raise ModelError(model.checkpoint.vocabulary.source, cause)


def _is_close(value: Any, written: Any) -> bool:
    """Compares an op's attribute with the one that was read back, which GGUF has rounded to float32."""
    if isinstance(value, Rope):
        return value.axes == written.axes and _is_close(
            (value.magnitude, value.frequencies), (written.magnitude, written.frequencies)
        )
    if isinstance(value, tuple) and isinstance(written, tuple):
        return len(value) == len(written) and all(map(_is_close, value, written))
    if isinstance(value, float | np.ndarray) or isinstance(written, float):
        is_comparable = value is not None and written is not None and np.shape(value) == np.shape(written)
        return is_comparable and np.allclose(value, written, rtol=1e-5, atol=1 / _NEVER_TURNS)
    return bool(value == written)
