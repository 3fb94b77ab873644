"""GGML's quantized types with blocks of 32 weights: Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL and MXFP4.

A block has small integers (quants) `q`, and a scale `d`. It may also have the quants' fifth bits `qh`, and a
minimum `m`. In place of `d`, MXFP4 has the exponent `e` of a power of two.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types.weight_type import Blocks, Bytes, Floats, WeightType

# What a nibble stands for in the IQ4 types. The levels are closer together near zero, as weights are.
IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
# And in MXFP4, where it is a 4-bit float. The levels are doubled to make them integers, and the scale halved.
MXFP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


def _nibbles(packed: Bytes) -> Bytes:
    """Unpacks bytes [..., n] into [..., 2n]: all the low nibbles, then all the high ones."""
    return np.concatenate([packed & 15, packed >> 4], axis=-1)


def _four_bits(blocks: Blocks) -> Bytes:
    return _nibbles(blocks["q"])


def _five_bits(blocks: Blocks) -> Bytes:
    fifth = np.unpackbits(blocks["qh"], axis=1, bitorder="little")
    return (_nibbles(blocks["q"]) | fifth << 4).view(np.uint8)


def _eight_bits(blocks: Blocks) -> NDArray[np.int8]:
    quants: NDArray[np.int8] = blocks["q"]
    return quants


def _iq4_levels(blocks: Blocks) -> NDArray[np.int8]:
    return IQ4_LEVELS[_four_bits(blocks)]


def _scale(blocks: Blocks) -> Floats:
    scale: Floats = blocks["d"].astype(np.float32)[:, None]
    return scale


def _symmetric_decoder(
    quants: Callable[[Blocks], NDArray[np.integer]], zero_point: int
) -> Callable[[Blocks], Floats]:
    """Makes the decoder of a type whose weight is d * (quant - zero_point)."""
    return lambda blocks: _scale(blocks) * (quants(blocks).astype(np.float32) - np.float32(zero_point))


def _asymmetric_decoder(quants: Callable[[Blocks], Bytes]) -> Callable[[Blocks], Floats]:
    """Makes the decoder of a type whose weight is d * quant + m."""
    return lambda blocks: _scale(blocks) * quants(blocks).astype(np.float32) + blocks["m"][:, None]


def _decode_mxfp4(blocks: Blocks) -> Floats:
    scale: Floats = np.ldexp(np.float32(1), blocks["e"].astype(np.int32) - 128)
    return scale[:, None] * MXFP4_LEVELS[_four_bits(blocks)]


def _reciprocal(scale: Floats) -> Floats:
    """Returns 1 / scale as a column, with 0 for a block that is all zeros."""
    return np.divide(1, scale, out=np.zeros_like(scale), where=scale != 0)[:, None]


def _signed_absmax(values: Floats) -> Floats:
    """Returns each block's weight of largest magnitude, with its sign."""
    # NumPy's `argmax` is quicker than its `max` on short rows.
    extreme: Floats = values[np.arange(len(values)), np.abs(values).argmax(axis=1)]
    return extreme


def _encode_q8_0(values: Floats, blocks: Blocks) -> None:
    scale = _signed_absmax(values) / np.float32(127)
    blocks["d"] = np.abs(scale, out=scale)
    quants = values * _reciprocal(scale)
    # Storing truncates, so adding the float just below one half rounds halves away from zero, as GGML does.
    quants += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), quants)
    blocks["q"] = quants


def _encode_q4_0(values: Floats, blocks: Blocks) -> None:
    scale = _signed_absmax(values) / np.float32(-8)
    blocks["d"] = scale
    quants = np.minimum((values * _reciprocal(scale) + np.float32(8.5)).astype(np.uint8), 15)
    blocks["q"] = quants[:, :16] | quants[:, 16:] << 4


_D = ("d", "<f2")
_M = ("m", "<f2")
_QH = ("qh", "u1", 4)
_Q = ("q", "u1", 16)

Q8_0 = WeightType(
    "Q8_0", 32, np.dtype([_D, ("q", "i1", 32)]), _symmetric_decoder(_eight_bits, 0), _encode_q8_0
)
Q4_0 = WeightType("Q4_0", 32, np.dtype([_D, _Q]), _symmetric_decoder(_four_bits, 8), _encode_q4_0)
Q4_1 = WeightType("Q4_1", 32, np.dtype([_D, _M, _Q]), _asymmetric_decoder(_four_bits))
Q5_0 = WeightType("Q5_0", 32, np.dtype([_D, _QH, _Q]), _symmetric_decoder(_five_bits, 16))
Q5_1 = WeightType("Q5_1", 32, np.dtype([_D, _M, _QH, _Q]), _asymmetric_decoder(_five_bits))
IQ4_NL = WeightType("IQ4_NL", 32, np.dtype([_D, _Q]), _symmetric_decoder(_iq4_levels, 0))
MXFP4 = WeightType("MXFP4", 32, np.dtype([("e", "u1"), _Q]), _decode_mxfp4)
