"""Reads a LoRA adapter in GGUF, as llama.cpp's convert_lora_to_gguf.py writes it."""

import re
from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.families import family_of
from octavo.model.formats import rope_order
from octavo.model.formats.adapters.adapter import Adapter, low_rank_product, transposed_in_memory
from octavo.model.formats.files import opened
from octavo.model.formats.gguf import container
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_FACTOR = re.compile(r"(?P<weight>.+)\.lora_[ab]")


def is_adapter(path: Path) -> bool:
    """Says whether a path is a GGUF file that holds an adapter."""
    return path.is_file() and _is_gguf(path) and _holds_adapter(container.read_container(path)[0])


def read(path: Path, base: Checkpoint) -> Adapter:
    if not _is_gguf(path):
        raise ModelError(path, "unsupported format: an adapter is a PEFT folder or a GGUF file")
    metadata, stored = container.read_container(path)
    _check(metadata, base)
    alpha = metadata.optional_number("adapter.lora.alpha")
    deltas: dict[str, Tensor] = {}
    whole = {}  # the norms of an adapter that was extracted from a full fine-tune
    for name, tensor in stored.items():
        if (factor := _FACTOR.fullmatch(name)) is None:
            whole[name] = tensor
            continue
        a = stored.get(f"{factor['weight']}.lora_a")
        b = stored.get(f"{factor['weight']}.lora_b")
        if a is None or b is None:
            raise ModelError(path, f"damaged: {name} lacks its other factor")
        if tensor is a:
            deltas |= _deltas(factor["weight"], a, b, alpha, path)
    spec = family_of(base.config).gguf
    deltas = spec.fix_tensors(deltas, base.config)
    if spec.interleaves_rope:
        deltas = rope_order.reordered(deltas, base.config)
    return Adapter(source=path, replacements=whole, deltas=deltas)


def _is_gguf(path: Path) -> bool:
    with opened(path) as file:
        return file.read(len(container.MAGIC)) == container.MAGIC


def _holds_adapter(metadata: Config) -> bool:
    return metadata.values.get("general.type") == "adapter"


def _check(metadata: Config, base: Checkpoint) -> None:
    family = family_of(base.config)
    architecture = metadata.text("general.architecture")
    if not _holds_adapter(metadata):
        cause = f"unsupported: this GGUF is of type {metadata.text('general.type', 'model')}, not an adapter"
    elif (kind := metadata.text("adapter.type")) != "lora":
        cause = f"unsupported adapter type {kind}; Octavo merges LoRA"
    elif "adapter.alora.invocation_tokens" in metadata:
        cause = "unsupported: Activated LoRA applies to only some tokens, so it cannot be merged"
    elif architecture not in (family.gguf.architecture, *family.gguf.variants):
        cause = f"does not fit this base model: it is for {architecture}, and the model is {family.name}"
    else:
        return
    raise ModelError(metadata.source, cause)


def _deltas(name: str, a: Tensor, b: Tensor, alpha: float | None, source: Path) -> dict[str, Tensor]:
    """Gives the change to one weight, or to each matrix of a stack of experts."""
    scale = alpha / b.columns if alpha else 1.0
    if name == "token_embd.weight":  # a is [tokens, rank], and b is [width, rank]
        return {name: low_rank_product(name, a, transposed_in_memory(b), scale, source)}
    if len(a.shape) == len(b.shape) == 3 and a.shape[0] == b.shape[0]:
        experts = (name.replace("_exps.", f".{number}.") for number in range(a.shape[0]))
        return {
            expert: low_rank_product(expert, b.matrix_at(number), a.matrix_at(number), scale, source)
            for number, expert in enumerate(experts)
        }
    return {name: low_rank_product(name, b, a, scale, source)}
