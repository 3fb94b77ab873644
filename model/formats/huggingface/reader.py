"""Reads a folder as transformers saves it: config.json, safetensors and tokenizer.json."""

from pathlib import Path

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families import family_of
from octavo.model.formats import other_parts
from octavo.model.formats.expert_stacks import unstacked
from octavo.model.formats.files import optional_json, read_json
from octavo.model.formats.huggingface import fp8, safetensors
from octavo.model.formats.huggingface.config import quantization_of, read_config
from octavo.model.formats.huggingface.heads import check_labels
from octavo.model.formats.huggingface.sentence_transformers import module_tensors, read_readout
from octavo.model.formats.huggingface.tensor_names import ignored_names, renamed
from octavo.model.formats.huggingface.vocabulary import read_vocabulary
from octavo.model.formats.legacy import jlama
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty", "suppress_tokens")


def read(folder: Path, vocabulary: Vocabulary | None) -> Checkpoint:
    config = read_config(folder)
    generation = optional_json(folder / "generation_config.json")
    spec = family_of(config).huggingface
    files = weight_files(folder)
    names = [name for file in files for name in safetensors.read_names(file)]
    parts = other_parts.parts_among(names, other_parts.HUGGING_FACE)
    notes = other_parts.notes_on(parts)
    ignored = ignored_names(spec)
    stored = [tensor for file in files for tensor in safetensors.read_tensors(file, ignored).values()]
    stored = jlama.with_scales(folder, stored)
    if quantization_of(config) == fp8.METHOD:
        stored = fp8.dequantized(stored, config.section("quantization_config"))
        notes.append(fp8.NOTE)
    tensors = unstacked(spec.fix_tensors(renamed(stored, spec), config), config)
    if packed := next((each for each in tensors.values() if each.type in safetensors.PACKED_TYPES), None):
        raise safetensors.unsupported_type(folder, packed.type.name, packed.name)
    readout = read_readout(folder, config)
    tensors |= module_tensors(folder, tensors)
    if "cls.output.weight" in tensors:
        check_labels(config, readout.labels)
    sampling = {key: generation.values[key] for key in _SAMPLING if key in generation}
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0
    return Checkpoint(
        folder,
        config,
        _with_tied_head(folder, config, tensors, embeds=readout.pooling is not None),
        vocabulary or read_vocabulary(folder),
        Config(generation.source, sampling),
        as_trained=all(tensor.type.is_float for tensor in stored),
        readout=readout,
        notes=notes,
        other_parts=parts,
    )


def pickled(source: Path | str) -> ModelError:
    return ModelError(source, "unsupported: pickled weights can run code; convert them to safetensors")


def shard_names(index: Path) -> list[str]:
    """Lists the files that a sharded model's index names."""
    shards = Config(index, read_json(index)).section("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    if not names or any(Path(name).name != name or not name.isprintable() for name in names):
        raise ModelError(index, "damaged: weight_map must name files in the same folder")
    return names


def weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return [folder / name for name in shard_names(index)]
    if pickle := next(folder.glob("pytorch_model*.bin"), None):
        raise pickled(pickle)
    raise ModelError(single, "missing: no such file")


def _with_tied_head(
    folder: Path, config: Config, tensors: dict[str, Tensor], *, embeds: bool
) -> dict[str, Tensor]:
    """Leaves a tied head as no tensor at all. Some tools save it twice, or only under the head's name."""
    head = tensors.get("output.weight")
    embedding = tensors.get("token_embd.weight")
    is_headless = embeds or all(
        name.endswith("Model") for name in config.items("architectures", str, ["ForCausalLM"])
    )
    if head is None and not is_headless and not config.flag("tie_word_embeddings", True):
        raise ModelError(folder, "missing tensor lm_head.weight, though tie_word_embeddings is false")
    if head and config.flag("tie_word_embeddings", True) and (embedding is None or _equal(head, embedding)):
        tensors["token_embd.weight"] = tensors.pop("output.weight")
    return tensors


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.type != b.type or a.shape != b.shape:
        return False
    spans = ((start, min(start + 1024, a.rows)) for start in range(0, a.rows, 1024))
    return all(np.array_equal(a.read(*span), b.read(*span)) for span in spans)
