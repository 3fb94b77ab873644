"""What every storage type has in common: a row of weights is a run of equal blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]
Blocks: TypeAlias = NDArray[Any]  # of a weight type's `block` dtype


@dataclass(frozen=True)
class WeightType:
    """One storage type, such as F16 or Q4_K: the layout of its block, and its decoder and encoder."""

    name: str
    block_size: int  # weights in a block; 1 for a float type
    block: np.dtype[Any] = field(repr=False)  # a block's fields, as they lie in a file
    decode_blocks: Callable[[Blocks], Floats] = field(repr=False)  # [n] -> [n, block_size]
    encode_blocks: Callable[[Floats, Blocks], None] | None = field(default=None, repr=False)  # fills [n]

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block.itemsize / self.block_size

    def nbytes(self, weights: int) -> int:
        """Returns how many bytes this many weights take. They must fill whole blocks."""
        return weights // self.block_size * self.block.itemsize

    def decode(self, raw: Bytes) -> Floats:
        """Dequantizes rows to float32: [rows, bytes] -> [rows, columns]."""
        return self.decode_blocks(raw.reshape(-1).view(self.block)).reshape(len(raw), -1)

    def encode(self, values: Floats) -> Bytes:
        """Quantizes rows of float32: [rows, columns] -> [rows, bytes]."""
        if self.encode_blocks is None:
            raise ValueError(f"Octavo reads {self.name} but does not write it")
        blocks = np.empty(values.size // self.block_size, self.block)
        # A weight that is not finite leaves a scale that is not finite, so the fault shows in the logits.
        with np.errstate(invalid="ignore", over="ignore"):
            self.encode_blocks(values.reshape(-1, self.block_size), blocks)
        return blocks.view(np.uint8).reshape(len(values), -1)
