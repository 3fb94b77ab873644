"""A type that no file stores. The `cpu` back end rounds an encoder's weights and their inputs to it.

A block's scale comes from its Euclidean length and not from its largest element. By the Cauchy-Schwarz
inequality, the dot product of any two blocks then fits in 31 bits. The error is about 1e-4 of a typical
element, which is half that of float16.
"""

import numpy as np

from octavo.model.weights.types.weight_type import Blocks, Floats, WeightType

BLOCK = 128
STEPS = 32_760  # in a block's length. An element that is the whole length still fits in 16 bits.
LEAST_LENGTH = 1e-15  # below it, the squares of a block's elements would underflow


def _decode(blocks: Blocks) -> Floats:
    values: Floats = blocks["q"] * blocks["d"][:, None]
    return values


def _encode(values: Floats, blocks: Blocks) -> None:
    scales = np.maximum(np.sqrt(np.einsum("ij,ij->i", values, values)), LEAST_LENGTH) / STEPS
    blocks["d"] = scales
    blocks["q"] = np.rint(values / scales[:, None])


INT16 = WeightType("INT16", BLOCK, np.dtype([("d", "<f4"), ("q", "<i2", BLOCK)]), _decode, _encode)
