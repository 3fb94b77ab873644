"""Each reader turns one kind of file into a checkpoint, and does nothing else."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.families import family_of
from octavo.model.formats import other_parts
from octavo.model.formats.adapters import with_adapters
from octavo.model.formats.files import opened
from octavo.model.formats.gguf import choice, container, mmproj
from octavo.model.formats.gguf import reader as gguf_reader
from octavo.model.formats.gguf import vocabulary as gguf_vocabulary
from octavo.model.formats.huggingface import reader as huggingface_reader
from octavo.model.formats.huggingface import tower as huggingface_tower
from octavo.model.formats.huggingface import vocabulary as huggingface_vocabulary
from octavo.model.formats.legacy import ggml, llama2c
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.model.weights.checkpoint import Checkpoint

_PICKLE_MAGICS = (b"PK\x03\x04", b"\x80\x02\x8a", b"\x80\x02c", b"\x80\x04\x95")


def read_checkpoint(
    path: Path, tokenizer: Path | None = None, adapters: Sequence[Path] = (), *, exact: bool = True
) -> Checkpoint:
    """Reads a model, whose format is told by its content, and merges any LoRA adapters into it.

    `tokenizer` replaces the model's own, and the adapters'. Unless `exact` is set, a 16-bit GGUF stays in 16
    bits where an adapter changes it.
    """
    vocabulary = _read_vocabulary(tokenizer) if tokenizer else None
    checkpoint = _read_any_format(path, vocabulary)
    if adapters:
        checkpoint = with_adapters(checkpoint, adapters, exact=exact)
        checkpoint = replace(checkpoint, vocabulary=vocabulary or checkpoint.vocabulary)
    return family_of(checkpoint.config).fix_checkpoint(checkpoint)


def read_tower(text: Checkpoint, path: Path | None) -> Checkpoint | None:
    """Reads a model's vision tower, if it has one: from `path`, its own files, or an mmproj beside it."""
    if path is None and text.source.is_dir():
        return huggingface_tower.read_tower(text) if other_parts.VISION in text.other_parts else None
    if path is None and "gguf_architecture" in text.config:
        name = choice.mmproj_for(text.source.name, [file.name for file in text.source.parent.glob("*.gguf")])
        path = text.source.with_name(name) if name else None
    return mmproj.read(path, text) if path else None


def _read_any_format(path: Path, vocabulary: Vocabulary | None) -> Checkpoint:
    if path.is_dir():
        file = _gguf_to_run(path)
        if file is None:
            return huggingface_reader.read(path, vocabulary)
        path = file
    start = _first_bytes(path)
    if start[:4] == container.MAGIC:
        return gguf_reader.read(path, vocabulary)
    if start[:4] in ggml.VERSIONS:
        return ggml.read(path, vocabulary)
    if start[:4] == llama2c.MAGIC or llama2c.is_plausible(start):
        return llama2c.read(path, vocabulary)
    if start[8:9] == b"{":
        raise ModelError(path, "unsupported: safetensors alone is not a model; name the folder that holds it")
    if start.startswith(_PICKLE_MAGICS):
        raise huggingface_reader.pickled(path)
    if len(start) < 28:
        raise ModelError(path, f"truncated: it has {len(start)} bytes")
    raise ModelError(path, "unsupported format: expected GGUF, GGML, llama2.c or a Hugging Face folder")


def _read_vocabulary(path: Path) -> Vocabulary:
    if path.is_dir():
        return huggingface_vocabulary.read_vocabulary(path)
    start = _first_bytes(path)
    if start[:4] == container.MAGIC:
        return gguf_vocabulary.read_vocabulary(container.read_container(path)[0])
    if start[1:4] == bytes(3):  # the length of a piece
        return llama2c.read_vocabulary(path)
    return huggingface_vocabulary.read_vocabulary(path.parent, path)


def _first_bytes(path: Path) -> bytes:
    with opened(path) as file:
        return file.read(28)


def _gguf_to_run(folder: Path) -> Path | None:
    """Finds a folder's one GGUF model. Safetensors with their config.json come before it."""
    has_safetensors = any((folder / f"model.safetensors{ending}").exists() for ending in ("", ".index.json"))
    if has_safetensors and (folder / "config.json").exists():
        return None
    models = choice.models([file.name for file in folder.glob("*.gguf")])
    if len(models) > 1:
        raise ModelError(folder, f"has several GGUF models; name one of them instead: {', '.join(models)}")
    return folder / models[0] if models else None
