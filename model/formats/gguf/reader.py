"""Reads a GGUF file into a checkpoint."""

import re
from dataclasses import replace
from pathlib import Path

from octavo.model.families import family_of
from octavo.model.formats import other_parts, rope_order
from octavo.model.formats.expert_stacks import unstacked
from octavo.model.formats.gguf import keys, octavo_0_1
from octavo.model.formats.gguf.config import (
    draft_layers,
    notes_on_ignored_settings,
    read_config,
    read_hparams,
)
from octavo.model.formats.gguf.container import read_container
from octavo.model.formats.gguf.vocabulary import read_vocabulary
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.model.weights.checkpoint import Checkpoint, Config, Readout
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32, Q8_0, WEIGHT_TYPES


def read(path: Path, vocabulary: Vocabulary | None) -> Checkpoint:
    metadata, stored = read_container(path)
    config = read_config(metadata, stored)
    hparams = read_hparams(metadata)
    spec = family_of(config).gguf
    parts = other_parts.in_gguf(draft_layers(metadata))
    unread = other_parts.parts_among(stored, parts)
    notes = other_parts.notes_on(unread)
    ignored = re.compile("|".join((*parts.values(), *spec.ignored_tensors)))
    stored = {name: tensor for name, tensor in stored.items() if not ignored.search(name)}
    if octavo_0_1.wrote(metadata):
        config = octavo_0_1.restored_config(config, hparams)
    else:
        notes += notes_on_ignored_settings(hparams)
    if foreign := sorted({tensor.type.name for tensor in stored.values()} - WEIGHT_TYPES.keys()):
        notes.append(f"{', '.join(foreign)} weights are converted to Q8_0 at load.")
    tensors = {name: runnable(tensor) for name, tensor in stored.items()}
    tensors = unstacked(spec.fix_tensors(tensors, config), config)
    if spec.interleaves_rope:
        tensors = rope_order.reordered(tensors, config)
    sampling = {
        setting: metadata.values.get(f"general.sampling.{key}") for setting, key in keys.SAMPLING.items()
    }
    sampling["suppress_tokens"] = metadata.values.get(keys.SUPPRESS_TOKENS)
    return Checkpoint(
        path,
        config,
        tensors,
        vocabulary or read_vocabulary(metadata),
        Config(path, sampling),
        readout=_readout(hparams),
        notes=notes,
        other_parts=unread,
    )


def runnable(tensor: Tensor) -> Tensor:
    """Gives a tensor in a type that back ends run."""
    if tensor.type.name not in WEIGHT_TYPES:
        tensor = tensor.converted(F32 if tensor.columns % Q8_0.block_size else Q8_0)
    if tensor.name in ("cls.output.weight", "token_types.weight"):  # a matrix, even if it has one row
        return replace(tensor, shape=(tensor.rows, tensor.columns))
    return tensor


def _readout(hparams: Config) -> Readout:
    return Readout(
        pooling=keys.POOLINGS.get(hparams.optional_size("pooling_type") or 0),
        normalized=hparams.flag("octavo.normalized", True),
        labels=tuple(hparams.items("classifier.output_labels", str, [])),
        score_activation=hparams.text("octavo.squash", "") or None,
        max_seq_length=hparams.optional_size("octavo.max_seq_length"),
    )
