"""The types in which keys and values are cached."""

from typing import Any, Literal, TypeAlias

import numpy as np

from octavo.model.weights.types import Bytes, Floats

KvType: TypeAlias = Literal["f32", "f16", "q8"]
Q8_GROUP = 32  # elements of a head that share a float32 scale
# A value that is not below this is cached as zeros, and its key as NaN. A mask hides a key but only
# multiplies a value by zero, so this way the fault shows in just the tokens that may see it.
VALUE_LIMITS = {"f32": 1e38, "f16": 65520.0, "q8": 1e38}
_FLOATS: dict[str, np.dtype[Any]] = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16)}


def head_bytes(kind: KvType, size: int) -> int:
    """For one head's key, or its value, at one position."""
    return size + 4 * -(-size // Q8_GROUP) if kind == "q8" else size * _FLOATS[kind].itemsize


def encode(kind: KvType, heads: Floats) -> Bytes:
    """[..., head size] -> [..., head bytes]"""
    if kind != "q8":
        return heads.astype(_FLOATS[kind]).view(np.uint8)
    size = heads.shape[-1]
    peaks = np.maximum.reduceat(np.abs(heads), np.arange(0, size, Q8_GROUP), axis=-1)
    inverses: Floats = np.divide(127, np.maximum(peaks, 1e-30), dtype=np.float32)
    integers = np.rint(np.multiply(heads, _spread(inverses, size))).astype(np.int8)
    return np.concatenate([integers.view(np.uint8), (peaks / 127).view(np.uint8)], axis=-1)


def decode(kind: KvType, stored: Bytes, size: int) -> Floats:
    if kind != "q8":
        return stored.view(_FLOATS[kind]).astype(np.float32)
    return stored[..., :size].view(np.int8) * _spread(stored[..., size:].copy().view(np.float32), size)


def _spread(groups: Floats, size: int) -> Floats:
    return groups.repeat(Q8_GROUP, axis=-1)[..., :size]
