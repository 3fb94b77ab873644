"""The arithmetic of the int8 KV cache, with which both of attention's matrix products are sums of integers.

Queries, keys and values are rotated, which spreads a head's outliers over all its elements and changes no dot
product. Each is then rounded by itself, so nothing in a page depends on another token. Keys and values become
signed bytes, and queries and probs unsigned ones.

A CPU without a dot product of bytes sums four products in 16 bits. Of each sixteen elements, such a "four" is
2n, 2n + 1, 2n + 8 and 2n + 9. The ranges below keep every four's sum within 16 bits, on every CPU alike.
"""

import numpy as np

from octavo.model.weights.types import Bytes, Floats

KEY_BLOCK = 128  # keys whose probs share a scale. Blocks start at multiples of this position.
HEAD_MULTIPLE = 16  # a head's size must be a multiple of this
QUERY_LEVELS = 192  # a query's range, widened to include zero, becomes 0 to this
# Before rounding, which may add a half to each, neither a four's positive elements nor its negative ones
# sum past these. 192 * 170 and 255 * 127 both fit.
KEY_FOUR = 168
PROB_FOUR = 253
TINY = 1e-30  # the least magnitude that is scaled to a whole range


def rotation_size(head_size: int) -> int:
    """Counts the elements that are rotated together: the largest power of two that divides the head."""
    return head_size & -head_size


def rotate(heads: Floats) -> Floats:
    """Applies the orthonormal Hadamard transform, which is its own inverse, to [..., head size]."""
    size = rotation_size(heads.shape[-1])
    rotated = heads * np.float32(size**-0.5)
    for bit in range(size.bit_length() - 1):
        low, high = np.split(rotated.reshape(-1, 2 << bit), 2, axis=-1)
        rotated = np.concatenate([low + high, low - high], axis=-1)
    return rotated.reshape(heads.shape)


def encode(keys: Floats, values: Floats) -> Bytes:
    """Rounds keys and values, each [..., heads, head size], to [..., K or V, heads, head bytes]."""
    keys = rotate(keys)
    values = rotate(values)
    fours = np.maximum(_largest_four(keys.clip(min=0)), _largest_four((-keys).clip(min=0)))
    key_limit = np.maximum(_absmax(keys), fours * np.float32(127 / KEY_FOUR))
    return np.stack([_encoded(keys, key_limit), _encoded(values, _absmax(values))], axis=-3)


def scores(queries: Floats, keys: Bytes) -> Floats:
    """Multiplies queries [..., rows, head size] by cached keys [..., keys, head bytes]."""
    rotated = rotate(queries)
    lowest = rotated.min(axis=-1, keepdims=True, initial=0)
    extent = np.maximum(rotated.max(axis=-1, keepdims=True, initial=0) - lowest, TINY)
    inverse = np.divide(QUERY_LEVELS, extent, dtype=np.float32)
    levels = np.rint((rotated - lowest) * inverse)
    integers, scales, sums = _fields(keys)
    dots = levels @ integers.swapaxes(-1, -2) + lowest * inverse * sums
    return np.asarray(dots * scales * (extent / QUERY_LEVELS), np.float32)


def weighted_values(probs: Floats, values: Bytes, first_position: int) -> Floats:
    """Multiplies probs [..., rows, keys] by cached values [..., keys, head bytes].

    Each value's scale moves into its prob, and then a row's probs are rounded block by block.
    """
    integers, scales, _ = _fields(values)
    before = first_position % KEY_BLOCK
    count = probs.shape[-1]
    padding = [(0, 0)] * (probs.ndim - 1) + [(before, -(before + count) % KEY_BLOCK)]
    blocks = np.pad(probs * scales, padding).reshape(*probs.shape[:-1], -1, KEY_BLOCK)
    step = np.maximum(_largest_four(blocks), TINY) / PROB_FOUR
    rounded = (np.rint(blocks / step) * step).reshape(*probs.shape[:-1], -1)
    return rotate(np.matmul(rounded[..., before : before + count], integers, dtype=np.float32))


def _absmax(heads: Floats) -> Floats:
    return np.asarray(np.abs(heads).max(axis=-1, keepdims=True))


def _largest_four(x: Floats) -> Floats:
    sixteens = x.reshape(*x.shape[:-1], -1, 16)
    twos = sixteens[..., :8] + sixteens[..., 8:]
    return np.asarray((twos[..., ::2] + twos[..., 1::2]).max(axis=(-1, -2))[..., None])


def _encoded(heads: Floats, limit: Floats) -> Bytes:
    """Lays out the integers, their scale and their sum. The magnitude `limit` becomes 127."""
    inverse = np.divide(127, np.maximum(limit, TINY), dtype=np.float32)
    integers = np.rint(np.nan_to_num(heads * inverse))
    floats = np.concatenate([limit / 127, integers.sum(axis=-1, keepdims=True)], axis=-1)
    return np.concatenate([integers.astype(np.int8).view(np.uint8), floats.view(np.uint8)], axis=-1)


def _fields(stored: Bytes) -> tuple[Floats, Floats, Floats]:
    """Gives the integers as [..., keys, head size], and their scales and sums, each as [..., 1, keys]."""
    floats = stored[..., None, :, -8:].copy().view(np.float32)
    return stored[..., :-8].view(np.int8).astype(np.float32), floats[..., 0], floats[..., 1]
