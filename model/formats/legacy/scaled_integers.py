"""Integers whose float32 scales are stored apart, as in llama2.c and Jlama, read as GGML's blocks."""

from collections.abc import Callable

import numpy as np

from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes, Floats, WeightType


def as_blocks(
    name: str,
    kind: WeightType,
    shape: tuple[int, ...],
    integers: Callable[[int, int], Bytes],
    scales: Callable[[int, int], Floats],
) -> Tensor:
    """Makes a tensor of `kind`.

    The functions give some rows' integers as `kind` lays them out, and one scale for each 32 of them.
    """

    def read(start: int, stop: int) -> Bytes:
        blocks = np.empty((stop - start) * shape[-1] // 32, kind.block)
        with np.errstate(over="ignore"):
            blocks["d"] = scales(start, stop).reshape(-1)
        blocks["q"] = integers(start, stop).view(blocks["q"].dtype).reshape(len(blocks), -1)
        return blocks.view(np.uint8).reshape(stop - start, -1)

    return Tensor(name, kind, shape, read)
