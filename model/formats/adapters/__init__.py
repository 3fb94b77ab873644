"""LoRA adapters, in PEFT's form and in llama.cpp's, which are merged into a checkpoint as it is read."""

from collections.abc import Sequence
from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.formats.adapters import llama_cpp, peft
from octavo.model.formats.adapters.adapter import Adapter
from octavo.model.formats.adapters.merge import merged, with_storage_types
from octavo.model.formats.gguf import choice
from octavo.model.weights.checkpoint import Checkpoint


def with_adapters(base: Checkpoint, paths: Sequence[Path], *, exact: bool) -> Checkpoint:
    """Merges the adapters in their order. Nothing is computed until a weight is read."""
    checkpoint = base
    for path in paths:
        checkpoint = merged(checkpoint, _read_adapter(path, checkpoint))
    return with_storage_types(checkpoint, base, exact=exact)


def _read_adapter(path: Path, base: Checkpoint) -> Adapter:
    if path.name in (peft.CONFIG, peft.WEIGHTS):
        path = path.parent
    if not path.is_dir():
        return llama_cpp.read(path, base)
    if (path / peft.CONFIG).exists():
        return peft.read(path, base)
    files = choice.models([file.name for file in path.glob("*.gguf")])
    if len(files) != 1:
        raise ModelError(path, f"missing: an adapter's folder must have {peft.CONFIG}, or one GGUF file")
    return llama_cpp.read(path / files[0], base)
