"""Reads a LoRA adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from octavo.model.errors import ModelError
from octavo.model.families import FAMILIES, family_of
from octavo.model.families.family import HuggingFaceSpec
from octavo.model.formats import other_parts
from octavo.model.formats.adapters.adapter import Adapter, low_rank_product, transposed_in_memory
from octavo.model.formats.adapters.peft_config import is_trained_whole, read_config, scale_of
from octavo.model.formats.expert_stacks import unstacked
from octavo.model.formats.huggingface import safetensors, sentence_transformers, vocabulary
from octavo.model.formats.huggingface.reader import pickled
from octavo.model.formats.huggingface.tensor_names import ignored_names, renamed
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.(?P<kind>lora_(embedding_)?)(?P<letter>[AB])(?P<suffix>\.weight)?")
# PEFT wraps a module that it adapts or copies, and then the wrapper's attribute is part of the name.
_WHOLE = re.compile(r"(?P<module>.+?)(\.(?P<wrapper>base_layer|original_module|modules_to_save))?(\.\w+)")


class Base(NamedTuple):
    name: str  # a path or a hub name
    revision: str | None


def is_adapter(folder: Path) -> bool:
    """Says whether a path is a folder with an adapter, and with no model of its own."""
    return (folder / CONFIG).is_file() and not any(folder.glob("model.safetensors*"))


def base_of(folder: Path) -> Base:
    """Reads which model an adapter was trained on."""
    config = read_config(folder / CONFIG)
    name = config.text("base_model_name_or_path", "")
    if not name:
        cause = "missing setting base_model_name_or_path; give the base as MODEL, and the adapter as --lora"
        raise ModelError(config.source, cause)
    return Base(name, config.text("revision", "") or None)


def read(folder: Path, base: Checkpoint) -> Adapter:
    config = read_config(folder / CONFIG)
    path = folder / WEIGHTS
    if not path.exists() and (folder / PICKLED_WEIGHTS).exists():
        raise pickled(folder / PICKLED_WEIGHTS)
    ignored = ignored_names(family_of(base.config).huggingface)
    saved = {
        name.removeprefix(_PREFIX): tensor for name, tensor in safetensors.read_tensors(path, None).items()
    }
    used = {name: tensor for name, tensor in saved.items() if not ignored.search(name)}
    if packed := next((tensor for tensor in used.values() if not tensor.type.is_float), None):
        raise safetensors.unsupported_type(path, packed.type.name, packed.name)

    base_weights, replacements = _whole_weights(used, config)
    products = _products(used, config, path)
    spec = _spec_for([*base_weights, *replacements, *products], base)

    def in_layout(named: dict[str, Tensor]) -> dict[str, Tensor]:
        return unstacked(spec.fix_tensors(named, base.config), base.config)

    # A product is [outputs, inputs] whatever fan_in_fan_out says. It takes the checkpoint's name, so that no
    # family knows it for a weight that transformers stores transposed.
    deltas = {name: replace(product, name=name) for name, product in renamed(products, spec).items()}
    adapter = Adapter(
        source=folder,
        base_weights=in_layout(renamed(base_weights, spec)),
        replacements=in_layout(renamed(replacements, spec)),
        deltas=in_layout(deltas),
        vocabulary=_vocabulary(folder, base.vocabulary),
        changes_vision_tower=any(map(re.compile(other_parts.HUGGING_FACE[other_parts.VISION]).search, saved)),
    )
    if not (folder / "modules.json").exists():
        return adapter
    return replace(
        adapter,
        readout=sentence_transformers.read_readout(folder, base.config),
        dense_modules=sentence_transformers.module_tensors(folder, {}),
    )


def _products(saved: dict[str, Tensor], config: Config, path: Path) -> list[Tensor]:
    """Multiplies each pair of factors. A product is named as the weight to which it adds."""
    products = []
    for name, tensor in saved.items():
        if (factor := _FACTOR.fullmatch(name)) is None:
            continue
        module = factor["module"]
        a, b = (saved.get(f"{module}.{factor['kind']}{each}{factor['suffix'] or ''}") for each in "AB")
        if a is None or b is None:
            raise ModelError(path, f"damaged: {name} lacks its other factor")
        if tensor is b:
            continue
        scale = scale_of(config, module, a.shape[0])
        if factor["kind"] == "lora_embedding_":  # a is [rank, tokens], and b is [width, rank]
            a, b = transposed_in_memory(b), transposed_in_memory(a)
        products.append(low_rank_product(f"{module}.weight", b, a, scale, path))
    return products


def _whole_weights(saved: dict[str, Tensor], config: Config) -> tuple[list[Tensor], list[Tensor]]:
    """Lists the base's own weights that were saved, and those of the modules that were trained whole."""
    base_weights: list[Tensor] = []
    replacements: list[Tensor] = []
    for name, tensor in saved.items():
        if _FACTOR.fullmatch(name):
            continue
        parts = _WHOLE.fullmatch(name)
        if parts is None or ".lora_" in name:
            raise ModelError(config.source.parent, f"unsupported: {name} is no part of a plain LoRA adapter")
        wrapper = parts["wrapper"]
        plain_name = name.replace(f".{wrapper}.", ".") if wrapper else name
        if wrapper == "modules_to_save" and plain_name in saved:  # a duplicate, which PEFT does not load
            continue
        is_copy = wrapper in (None, "modules_to_save") and is_trained_whole(config, parts["module"])
        (replacements if is_copy else base_weights).append(replace(tensor, name=plain_name))
    return base_weights, replacements


def _spec_for(tensors: Collection[Tensor], base: Checkpoint) -> HuggingFaceSpec:
    """Finds the family whose names the adapter has. One GGUF architecture may stand for several."""
    own = family_of(base.config)
    if "gguf_architecture" not in base.config:
        return own.huggingface
    kin = [family for family in FAMILIES.values() if family.gguf.architecture == own.gguf.architecture]
    specs = (family.huggingface for family in (own, *kin))
    return max(specs, key=lambda spec: len(renamed(tensors, spec).keys() & base.tensors.keys()))


def _vocabulary(folder: Path, base: Vocabulary) -> Vocabulary:
    """Reads the tokenizer and the chat template that training saved. What it did not save is the base's."""
    if not any((folder / name).exists() for name in vocabulary.DEFINITIONS):
        return replace(base, chat_templates=vocabulary.read_chat_templates(folder) or base.chat_templates)
    own = vocabulary.read_vocabulary(folder)
    return replace(
        own,
        bos=base.bos if own.bos is None else own.bos,
        end_tokens=own.end_tokens | base.end_tokens,
        chat_templates=own.chat_templates or base.chat_templates,
    )
