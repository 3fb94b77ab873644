"""GGML's blocks of 32 weights: small integers `q` and one scale `d`."""

import numpy as np

from octavo.model.quant.weight_type import Blocks, Floats, WeightType


def _scale(blocks: Blocks) -> Floats:
    scale: Floats = blocks["d"].astype(np.float32)[:, None]
    return scale


def _inverse(scale: Floats) -> Floats:
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)[:, None]


def _extreme(values: Floats) -> Floats:
    """Each block's signed weight of largest magnitude. NumPy's `argmax` beats its `max` on short rows."""
    extreme: Floats = values[np.arange(len(values)), np.abs(values).argmax(axis=1)]
    return extreme


def _decode_q8_0(blocks: Blocks) -> Floats:
    return _scale(blocks) * blocks["q"].astype(np.float32)


def _encode_q8_0(values: Floats, blocks: Blocks) -> None:
    scale = _extreme(values) / np.float32(127)
    blocks["d"] = np.abs(scale, out=scale)
    steps = values * _inverse(scale)
    # Storing truncates, so adding the float just below one half rounds halves away from zero, as GGML does.
    steps += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), steps)
    blocks["q"] = steps


def _decode_q4_0(blocks: Blocks) -> Floats:
    nibbles = np.concatenate([blocks["q"] & 15, blocks["q"] >> 4], axis=1)
    return _scale(blocks) * (nibbles.astype(np.float32) - np.float32(8))


def _encode_q4_0(values: Floats, blocks: Blocks) -> None:
    blocks["d"] = scale = _extreme(values) / np.float32(-8)
    nibbles = np.minimum((values * _inverse(scale) + np.float32(8.5)).astype(np.uint8), 15)
    blocks["q"] = nibbles[:, :16] | nibbles[:, 16:] << 4


Q8_0 = WeightType("Q8_0", 32, np.dtype([("d", "<f2"), ("q", "i1", 32)]), _decode_q8_0, _encode_q8_0)
Q4_0 = WeightType("Q4_0", 32, np.dtype([("d", "<f2"), ("q", "u1", 16)]), _decode_q4_0, _encode_q4_0)
