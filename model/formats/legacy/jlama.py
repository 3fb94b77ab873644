"""Jlama's quantized safetensors: a tensor of type Q4 or I8, and its scales in another named NAME.qb."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.formats.legacy.scaled_integers import as_blocks
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Q4_0, Q8_0

# The integers alone. They are laid out as in GGML's blocks.
TYPES = {
    name: replace(kind, name=name, block=np.dtype([("q", kind.block["q"])]))
    for name, kind in (("Q4", Q4_0), ("I8", Q8_0))
}


def with_scales(folder: Path, tensors: list[Tensor]) -> list[Tensor]:
    """Joins each quantized tensor with its scales. Other files' tensors pass through unchanged."""
    named = {tensor.name: tensor for tensor in tensors}
    if not any(tensor.type.name in TYPES for tensor in tensors):
        return tensors
    for tensor in tensors:
        if tensor.type.name in TYPES:
            named[tensor.name] = _joined(folder, tensor, named.pop(f"{tensor.name}.qb", None))
    return [_as_vector(tensor) for tensor in named.values()]


def _joined(folder: Path, integers: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None or not scales.type.is_float or scales.shape != (integers.rows, integers.columns // 32):
        cause = f"unsupported: {integers.name} is {integers.type.name} with no .qb scales; use floats"
        raise ModelError(folder, cause)
    kind = Q4_0 if integers.type.name == "Q4" else Q8_0
    return as_blocks(
        integers.name, kind, integers.shape, integers.read, lambda a, b: scales.type.decode(scales.read(a, b))
    )


def _as_vector(tensor: Tensor) -> Tensor:
    """Restores a vector, which Jlama writes as a matrix of one row. A classifier of one label is a matrix."""
    is_vector = tensor.rows == 1 and not tensor.name.endswith("classifier.weight")
    return replace(tensor, shape=(tensor.columns,)) if is_vector else tensor
