"""What an adapter changes in a checkpoint, the same whatever its file format."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from octavo.model.errors import ModelError
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.model.weights.checkpoint import Readout
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32, Bytes, Floats

_FLOAT64_BITS = 53


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """The tensors have a checkpoint's names and layout, and apply in the order of the fields."""

    source: Path
    # The base's own weights as they were in training, such as an embedding that was given more tokens.
    base_weights: dict[str, Tensor] = field(default_factory=dict)
    # Modules that were trained whole. Each is a copy, so it no longer shares a weight with another.
    replacements: dict[str, Tensor] = field(default_factory=dict)
    deltas: dict[str, Tensor] = field(default_factory=dict)  # added to the weights
    # What follows is None, or empty, where the base's own stands.
    vocabulary: Vocabulary | None = None
    readout: Readout | None = None
    dense_modules: dict[str, Tensor] = field(default_factory=dict)
    changes_vision_tower: bool = False  # which is not merged


def low_rank_product(name: str, left: Tensor, right: Tensor, scale: float, source: Path) -> Tensor:
    """Makes `scale * left @ right`, from [outputs, rank] and [rank, inputs]. It is computed as it is read.

    BLAS orders a sum by the number of rows and of threads, which must not show in a weight. So the factors
    are rounded until every sum is exact in float64. That leaves them 21 bits or more, up to rank 2,048.
    """
    if len(left.shape) != 2 or len(right.shape) != 2 or left.columns != right.rows:
        shapes = f"{list(left.shape)} and {list(right.shape)}"
        raise ModelError(source, f"damaged: the factors of {name} have shapes {shapes}")
    bits = (_FLOAT64_BITS - (right.rows - 1).bit_length()) // 2

    def read(start: int, stop: int) -> Bytes:
        rows = left.type.decode(left.read(start, stop)).reshape(stop - start, -1)
        columns = right.values()
        if not (np.isfinite(rows).all() and np.isfinite(columns).all()):
            raise ModelError(source, f"damaged: a factor of {name} has a NaN or an infinity")
        product = _to_fixed_point(rows, bits, axis=1) @ _to_fixed_point(columns, bits, axis=0)
        return F32.encode(product.astype(np.float32) * np.float32(scale))

    return Tensor(name, F32, (left.rows, right.columns), read)


def transposed_in_memory(factor: Tensor) -> Tensor:
    """Transposes a factor once, where `Tensor.transposed` would read all of it for each few rows."""
    return Tensor.from_array(factor.name, np.ascontiguousarray(factor.values().T))


def _to_fixed_point(values: Floats, bits: int, axis: int) -> NDArray[np.float64]:
    """Rounds each run along the axis to so many bits, counted from its largest magnitude."""
    _, exponents = np.frexp(np.abs(values).max(axis, keepdims=True))
    steps: NDArray[np.float64] = np.ldexp(1.0, exponents - bits)
    return np.rint(values / steps) * steps
