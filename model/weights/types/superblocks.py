"""GGML's blocks of 256 weights, in which each run of 16 or 32 has a small integer scale of its own.

A weight is d * scale * integer - dmin * minimum.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types.blocks import IQ4_LEVELS
from octavo.model.weights.types.weight_type import Blocks, Bytes, Floats, WeightType


def _planes(packed: Bytes, width: int, run: int) -> NDArray[np.int8]:
    """[blocks, n] bytes as integers of `width` bits: of each `run` bytes the lowest bits, then the next."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    planes = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << width) - 1
    return planes.reshape(len(packed), -1).view(np.int8)


def unpacked_scales(name: str, blocks: Blocks) -> dict[str, NDArray[Any]]:
    """Each run's scale, and its minimum if the type has them: int8 [blocks, runs]."""
    if name == "Q6_K":
        return {"scales": blocks["scales"]}
    packed = blocks["packed_scales"]
    if name == "Q2_K":
        return {"scales": packed & 15, "minimums": packed >> 4}
    if name == "Q3_K":
        return {"scales": (_planes(packed[:, :8], 4, 8) | _planes(packed[:, 8:], 2, 4) << 4) - 32}
    if name == "IQ4_XS":
        return {"scales": (_planes(packed[:, 2:], 4, 1) | _planes(packed[:, :2], 2, 1) << 4) - 32}
    # The first four scales and minimums have a byte each, whose spare bits top up the last four's nibbles.
    scales, minimums, last = np.ascontiguousarray(packed).view("<u4").T.copy()  # four bytes at a time

    def eight(first: NDArray[np.uint32], low: NDArray[np.uint32]) -> Bytes:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], -1).view(np.uint8)

    return {"scales": eight(scales, last), "minimums": eight(minimums, last >> 4)}


def _weight_type(
    name: str, fields: list[Any], integers: Callable[[Blocks], NDArray[np.integer]]
) -> WeightType:
    def decode(blocks: Blocks) -> Floats:
        small = {
            key: value.astype(np.float32)[..., None] for key, value in unpacked_scales(name, blocks).items()
        }
        runs = integers(blocks).reshape(*small["scales"].shape[:2], -1)
        values: Floats = blocks["d"][:, None, None] * small["scales"] * runs
        if "minimums" in small:
            values -= blocks["dmin"][:, None, None] * small["minimums"]
        return values.reshape(-1, 256)

    return WeightType(name, 256, np.dtype(fields), decode)


_D, _DMIN, _SIX_BITS = ("d", "<f2"), ("dmin", "<f2"), ("packed_scales", "u1", 12)
Q2_K = _weight_type(
    "Q2_K", [("packed_scales", "u1", 16), ("q", "u1", 64), _D, _DMIN], lambda b: _planes(b["q"], 2, 32)
)
Q3_K = _weight_type(
    "Q3_K",
    [("qh", "u1", 32), ("q", "u1", 64), _SIX_BITS, _D],
    lambda b: (_planes(b["q"], 2, 32) | _planes(b["qh"], 1, 32) << 2) - 4,
)
Q4_K = _weight_type("Q4_K", [_D, _DMIN, _SIX_BITS, ("q", "u1", 128)], lambda b: _planes(b["q"], 4, 32))
Q5_K = _weight_type(
    "Q5_K",
    [_D, _DMIN, _SIX_BITS, ("qh", "u1", 32), ("q", "u1", 128)],
    lambda b: _planes(b["q"], 4, 32) | _planes(b["qh"], 1, 32) << 4,
)
Q6_K = _weight_type(
    "Q6_K",
    [("q", "u1", 128), ("qh", "u1", 64), ("scales", "i1", 16), _D],
    lambda b: (_planes(b["q"], 4, 64) | _planes(b["qh"], 2, 32) << 4) - 32,
)
IQ4_XS = _weight_type(
    "IQ4_XS", [_D, ("packed_scales", "u1", 6), ("q", "u1", 128)], lambda b: IQ4_LEVELS[_planes(b["q"], 4, 16)]
)
