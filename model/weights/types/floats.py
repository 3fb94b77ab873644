"""The floating-point types F32, F16 and BF16, whose block is one weight."""

import numpy as np

from octavo.model.weights.types.weight_type import Blocks, Floats, WeightType


def _decode_ieee(blocks: Blocks) -> Floats:
    return blocks["value"].astype(np.float32, copy=False)


def _encode_ieee(values: Floats, blocks: Blocks) -> None:
    blocks["value"] = values[:, 0]


def _decode_bfloat(blocks: Blocks) -> Floats:
    bits = blocks["value"].astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


F32 = WeightType("F32", 1, np.dtype([("value", "<f4")]), _decode_ieee, _encode_ieee)
F16 = WeightType("F16", 1, np.dtype([("value", "<f2")]), _decode_ieee, _encode_ieee)
BF16 = WeightType("BF16", 1, np.dtype([("value", "<u2")]), _decode_bfloat)
