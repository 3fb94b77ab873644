"""FP8 checkpoints: a matrix of 8-bit floats, and beside it NAME_scale_inv, which multiplies it.

The scales are one number for the whole matrix, or one for each block of `weight_block_size`.
"""

from dataclasses import replace

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.weights.checkpoint import Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32, Bytes, Floats, WeightType

METHOD = "fp8"
NOTE = "FP8 weights are dequantized at load."
_SCALES = "_scale_inv"
_UNUSED = "activation_scale"  # for kernels that round their inputs to FP8 too


def _e4m3_values() -> Floats:
    """Lists the value of each byte: a sign, 4 bits of exponent biased by 7, and 3 of mantissa."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent > 0, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    magnitudes[-1] = np.nan  # the type has no infinity
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


_VALUES = _e4m3_values()
E4M3 = WeightType("F8_E4M3", 1, np.dtype([("code", "u1")]), lambda blocks: _VALUES[blocks["code"]])


def dequantized(tensors: list[Tensor], quantization: Config) -> list[Tensor]:
    """Joins each FP8 matrix with its scales, as float32 that is computed as it is read."""
    named = {tensor.name: tensor for tensor in tensors if not tensor.name.endswith(_UNUSED)}
    for tensor in tensors:
        if tensor.type == E4M3:
            if (scales := named.pop(tensor.name + _SCALES, None)) is None:
                raise ModelError(quantization.source.parent, f"missing tensor {tensor.name}{_SCALES}")
            named[tensor.name] = _scaled(tensor, scales, quantization)
    return list(named.values())


def _scaled(codes: Tensor, scales: Tensor, quantization: Config) -> Tensor:
    """Scales a matrix, or each of a stack of them."""
    height = codes.shape[-2] if len(codes.shape) > 1 else 1
    matrices = codes.rows // height
    block = quantization.items("weight_block_size", int, [height, codes.columns])
    if len(block) != 2 or min(block) < 1:
        raise ModelError(quantization.source, "damaged: weight_block_size must be two positive integers")
    grid = (matrices, -(-height // block[0]), -(-codes.columns // block[1]))
    fits = scales.rows * scales.columns == np.prod(grid) and grid[2] in (1, scales.columns)
    if not fits or scales.type.block.itemsize == 1:
        found = f"{scales.type.name} scales of shape {list(scales.shape)}"
        raise ModelError(quantization.source.parent, f"unsupported: tensor {codes.name} has {found}")

    def read(start: int, stop: int) -> Bytes:
        matrix, row = np.divmod(np.arange(start, stop), height)
        by_row = scales.values().reshape(grid)[matrix, row // block[0]]
        factors = by_row[:, np.arange(codes.columns) // block[1]]
        return F32.encode(E4M3.decode(codes.read(start, stop)) * factors)

    return replace(codes, type=F32, read=read)
