"""GGML's quantized types with super-blocks of 256 weights: the K-quants Q2_K to Q6_K, and IQ4_XS.

Each sub-block of 16 or 32 weights has a small integer scale of its own, and in some types a minimum. A weight
is d * scale * quant - dmin * minimum.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types.blocks import IQ4_LEVELS
from octavo.model.weights.types.weight_type import Blocks, Bytes, Floats, WeightType


def _unpack_bits(packed: Bytes, width: int, run: int) -> NDArray[np.int8]:
    """Unpacks [blocks, n] bytes into integers of `width` bits, in GGML's order.

    Each run of `run` bytes gives first the lowest bits of all its bytes, then the next bits, and so on.
    """
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    planes = packed.reshape(len(packed), -1, 1, run) >> shifts & ((1 << width) - 1)
    return planes.reshape(len(packed), -1).view(np.int8)


def unpacked_scales(name: str, blocks: Blocks) -> dict[str, NDArray[Any]]:
    """Unpacks each sub-block's scale, and its minimum if the type has them, to bytes [blocks, sub-blocks]."""
    if name == "Q6_K":
        return {"scales": blocks["scales"]}
    packed = blocks["packed_scales"]
    if name == "Q2_K":
        return {"scales": packed & 15, "minimums": packed >> 4}
    if name == "Q3_K":
        return {"scales": (_unpack_bits(packed[:, :8], 4, 8) | _unpack_bits(packed[:, 8:], 2, 4) << 4) - 32}
    if name == "IQ4_XS":
        return {"scales": (_unpack_bits(packed[:, 2:], 4, 1) | _unpack_bits(packed[:, :2], 2, 1) << 4) - 32}
    # Q4_K and Q5_K have eight scales and eight minimums of six bits. The first four of each have a byte
    # apiece, whose two spare bits are the high bits of the last four, which have a nibble apiece.
    scales, minimums, last = np.ascontiguousarray(packed).view("<u4").T.copy()  # four bytes at a time

    def six_bit_values(first: NDArray[np.uint32], low: NDArray[np.uint32]) -> Bytes:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], -1).view(np.uint8)

    return {"scales": six_bit_values(scales, last), "minimums": six_bit_values(minimums, last >> 4)}


def _superblock_type(
    name: str, fields: list[Any], quants: Callable[[Blocks], NDArray[np.integer]]
) -> WeightType:
    """Makes a type from its block's fields, and from a function that unpacks a block's 256 quants."""

    def decode(blocks: Blocks) -> Floats:
        unpacked = unpacked_scales(name, blocks)
        scales = unpacked["scales"].astype(np.float32)[..., None]  # [blocks, sub-blocks, 1]
        sub_blocks = quants(blocks).reshape(*scales.shape[:2], -1)
        values: Floats = blocks["d"][:, None, None] * scales * sub_blocks
        if "minimums" in unpacked:
            values -= blocks["dmin"][:, None, None] * unpacked["minimums"].astype(np.float32)[..., None]
        return values.reshape(-1, 256)

    return WeightType(name, 256, np.dtype(fields), decode)


_D = ("d", "<f2")
_DMIN = ("dmin", "<f2")
_SIX_BIT_SCALES = ("packed_scales", "u1", 12)

Q2_K = _superblock_type(
    "Q2_K",
    [("packed_scales", "u1", 16), ("q", "u1", 64), _D, _DMIN],
    lambda blocks: _unpack_bits(blocks["q"], 2, 32),
)
Q3_K = _superblock_type(
    "Q3_K",
    [("qh", "u1", 32), ("q", "u1", 64), _SIX_BIT_SCALES, _D],
    lambda blocks: (_unpack_bits(blocks["q"], 2, 32) | _unpack_bits(blocks["qh"], 1, 32) << 2) - 4,
)
Q4_K = _superblock_type(
    "Q4_K", [_D, _DMIN, _SIX_BIT_SCALES, ("q", "u1", 128)], lambda blocks: _unpack_bits(blocks["q"], 4, 32)
)
Q5_K = _superblock_type(
    "Q5_K",
    [_D, _DMIN, _SIX_BIT_SCALES, ("qh", "u1", 32), ("q", "u1", 128)],
    lambda blocks: _unpack_bits(blocks["q"], 4, 32) | _unpack_bits(blocks["qh"], 1, 32) << 4,
)
Q6_K = _superblock_type(
    "Q6_K",
    [("q", "u1", 128), ("qh", "u1", 64), ("scales", "i1", 16), _D],
    lambda blocks: (_unpack_bits(blocks["q"], 4, 64) | _unpack_bits(blocks["qh"], 2, 32) << 4) - 32,
)
IQ4_XS = _superblock_type(
    "IQ4_XS",
    [_D, ("packed_scales", "u1", 6), ("q", "u1", 128)],
    lambda blocks: IQ4_LEVELS[_unpack_bits(blocks["q"], 4, 16)],
)
