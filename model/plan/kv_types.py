"""The types in which keys and values are cached."""

from typing import Any, Literal, TypeAlias

import numpy as np

from octavo.model.weights.types import Bytes, Floats

KvType: TypeAlias = Literal["f32", "f16", "q8", "int8"]  # `int8_attention` defines the last
Q8_GROUP = 32  # elements of a head that share a float32 scale
# A value that is not below this is cached as zeros, and its key as NaN. A mask hides a key but only
# multiplies a value by zero, so this way the fault shows in just the tokens that may see it.
VALUE_LIMITS = {"f32": 1e38, "f16": 65520.0, "q8": 1e38, "int8": 1e30}
_FLOAT_DTYPES: dict[str, np.dtype[Any]] = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16)}


def head_bytes(kv_type: KvType, size: int) -> int:
    """Counts the bytes of one head's key, or of its value, at one position."""
    if kv_type == "int8":
        return size + 8  # a float32 scale, and the float32 sum of the integers
    return size + 4 * -(-size // Q8_GROUP) if kv_type == "q8" else size * _FLOAT_DTYPES[kv_type].itemsize


def encode(kv_type: KvType, heads: Floats) -> Bytes:
    """Rounds keys or values for any cache but int8: [..., head size] -> [..., head bytes]."""
    if kv_type != "q8":
        return heads.astype(_FLOAT_DTYPES[kv_type]).view(np.uint8)
    size = heads.shape[-1]
    absmax = np.maximum.reduceat(np.abs(heads), np.arange(0, size, Q8_GROUP), axis=-1)
    inverse_scales: Floats = np.divide(127, np.maximum(absmax, 1e-30), dtype=np.float32)
    integers = np.rint(np.multiply(heads, _per_element(inverse_scales, size))).astype(np.int8)
    return np.concatenate([integers.view(np.uint8), (absmax / 127).view(np.uint8)], axis=-1)


def decode(kv_type: KvType, stored: Bytes, size: int) -> Floats:
    """Reads cached keys or values back as float32: [..., head bytes] -> [..., head size]."""
    if kv_type != "q8":
        return stored.view(_FLOAT_DTYPES[kv_type]).astype(np.float32)
    scales = stored[..., size:].copy().view(np.float32)
    return stored[..., :size].view(np.int8) * _per_element(scales, size)


def _per_element(groups: Floats, size: int) -> Floats:
    return groups.repeat(Q8_GROUP, axis=-1)[..., :size]
