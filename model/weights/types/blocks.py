"""GGML's blocks of 32 weights: small integers `q`, their fifth bits `qh`, a scale `d` and a minimum `m`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types.weight_type import Blocks, Bytes, Floats, WeightType

# What a nibble stands for in the IQ4 types. The levels are closer together near zero, as weights are.
IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)


def _scale(blocks: Blocks) -> Floats:
    scale: Floats = blocks["d"].astype(np.float32)[:, None]
    return scale


def _inverse(scale: Floats) -> Floats:
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)[:, None]


def _extreme(values: Floats) -> Floats:
    """Each block's signed weight of largest magnitude. NumPy's `argmax` beats its `max` on short rows."""
    extreme: Floats = values[np.arange(len(values)), np.abs(values).argmax(axis=1)]
    return extreme


def _encode_q8_0(values: Floats, blocks: Blocks) -> None:
    scale = _extreme(values) / np.float32(127)
    blocks["d"] = np.abs(scale, out=scale)
    steps = values * _inverse(scale)
    # Storing truncates, so adding the float just below one half rounds halves away from zero, as GGML does.
    steps += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), steps)
    blocks["q"] = steps


def nibbles(packed: Bytes) -> Bytes:
    """[..., n] -> [..., 2n]: all the low nibbles, then all the high ones."""
    return np.concatenate([packed & 15, packed >> 4], axis=-1)


def _five_bits(blocks: Blocks) -> Bytes:
    fifth = np.unpackbits(blocks["qh"], axis=1, bitorder="little")
    return (nibbles(blocks["q"]) | fifth << 4).view(np.uint8)


def _centered(integers: Callable[[Blocks], NDArray[np.integer]], zero: int) -> Callable[[Blocks], Floats]:
    return lambda blocks: _scale(blocks) * (integers(blocks).astype(np.float32) - np.float32(zero))


def _with_minimum(integers: Callable[[Blocks], Bytes]) -> Callable[[Blocks], Floats]:
    return lambda blocks: _scale(blocks) * integers(blocks).astype(np.float32) + blocks["m"][:, None]


def _four_bits(blocks: Blocks) -> Bytes:
    return nibbles(blocks["q"])


def _encode_q4_0(values: Floats, blocks: Blocks) -> None:
    blocks["d"] = scale = _extreme(values) / np.float32(-8)
    steps = np.minimum((values * _inverse(scale) + np.float32(8.5)).astype(np.uint8), 15)
    blocks["q"] = steps[:, :16] | steps[:, 16:] << 4


_D, _M, _QH, _Q = ("d", "<f2"), ("m", "<f2"), ("qh", "u1", 4), ("q", "u1", 16)
Q8_0 = WeightType("Q8_0", 32, np.dtype([_D, ("q", "i1", 32)]), _centered(lambda b: b["q"], 0), _encode_q8_0)
Q4_0 = WeightType("Q4_0", 32, np.dtype([_D, _Q]), _centered(_four_bits, 8), _encode_q4_0)
Q4_1 = WeightType("Q4_1", 32, np.dtype([_D, _M, _Q]), _with_minimum(_four_bits))
Q5_0 = WeightType("Q5_0", 32, np.dtype([_D, _QH, _Q]), _centered(_five_bits, 16))
Q5_1 = WeightType("Q5_1", 32, np.dtype([_D, _M, _QH, _Q]), _with_minimum(_five_bits))
IQ4_NL = WeightType("IQ4_NL", 32, np.dtype([_D, _Q]), _centered(lambda b: IQ4_LEVELS[_four_bits(b)], 0))
