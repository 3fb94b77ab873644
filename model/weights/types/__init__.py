"""The weight types: floats, and GGML's quantized block formats.

Each has a NumPy decoder, which dequantizes it. Those that Octavo writes have an encoder, which quantizes.
"""

from octavo.model.weights.types.blocks import IQ4_NL, MXFP4, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0
from octavo.model.weights.types.floats import BF16, F16, F32
from octavo.model.weights.types.superblocks import IQ4_XS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from octavo.model.weights.types.weight_type import Bytes, Floats, WeightType

_FLOATS = (F32, F16, BF16)
_BLOCKS = (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, MXFP4)
_SUPERBLOCKS = (Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS)
WEIGHT_TYPES = {kind.name: kind for kind in (*_FLOATS, *_BLOCKS, *_SUPERBLOCKS)}

__all__ = ["BF16", "F16", "F32", "MXFP4", "Q4_0", "Q8_0", "WEIGHT_TYPES", "Bytes", "Floats", "WeightType"]
