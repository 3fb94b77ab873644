"""GGML's numbers for weight types, which GGUF kept."""

from functools import cache
from pathlib import Path

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.weights.types import WEIGHT_TYPES, WeightType

_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    20: "IQ4_NL",
    23: "IQ4_XS",
    30: "BF16",
    39: "MXFP4",
}


def weight_type(source: Path, tensor: str, number: int) -> WeightType:
    """Looks up a type. One that is not in WEIGHT_TYPES must be converted before a back end sees it."""
    kind = WEIGHT_TYPES[_NAMES[number]] if number in _NAMES else _decoded_by_gguf(number)
    if kind is None:
        cause = f"unsupported type number {number} of {tensor}; use a file such as Q4_K_M or Q8_0"
        raise ModelError(source, cause)
    return kind


@cache
def _decoded_by_gguf(number: int) -> WeightType | None:
    """Wraps a type that Octavo lacks, if the gguf package can decode it."""
    import gguf  # slow to import, and most files have no need of it

    try:
        kind = gguf.GGMLQuantizationType(number)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, KeyError, NotImplementedError):
        return None
    block = np.dtype([("bytes", "u1", size)])
    return WeightType(kind.name, weights, block, lambda blocks: gguf.dequantize(blocks["bytes"], kind))
