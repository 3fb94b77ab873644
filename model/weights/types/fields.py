"""Repacks a quantized block's fields for the kernels. Only those that are slow to unpack differ from GGML."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types.superblocks import unpacked_scales
from octavo.model.weights.types.weight_type import Blocks, WeightType

# Moves the fifth bit of weight 4i + b to bit i of byte b, so that one shift finds those of four neighbours.
_FIFTH_BITS = np.array(
    [sum((v >> n & 1) << 8 * (n % 4) + n // 4 for n in range(8)) for v in range(256)], "<u4"
)


def kernel_fields(kind: WeightType, blocks: Blocks, *, signed: bool) -> dict[str, NDArray[Any]]:
    """Returns the blocks' fields by name, with sub-block scales unpacked and fifth bits reordered.

    Unless `signed`, Q8_0's quants are made unsigned by adding 128. MXFP4's exponent gets float32's bias.
    """
    fields = {name: blocks[name] for name in kind.block.names or ()}
    if "packed_scales" in fields and kind.name != "Q2_K":  # whose nibbles are quick to take apart
        del fields["packed_scales"]
        fields |= unpacked_scales(kind.name, blocks)
    if kind.block_size == 32 and "qh" in fields:
        fields["qh"] = reduce(np.bitwise_or, (_FIFTH_BITS[fields["qh"][:, i]] << 2 * i for i in range(4)))
    if kind.name == "Q8_0" and not signed:
        fields["q"] = fields["q"].view(np.uint8) ^ 0x80
    if kind.name == "MXFP4":
        fields["e"] = np.maximum(fields["e"], 1) - 1  # the two scales that would be subnormal become 0
    return fields


def panel_fields(kind: WeightType, blocks: Blocks, *, signed: bool) -> dict[str, NDArray[Any]]:
    """Returns `kernel_fields` as the `cpu` back end wants them, with most of Q6_K's quants in one piece."""
    fields = kernel_fields(kind, blocks, signed=signed)
    if kind.name == "Q6_K":
        fields |= _whole_six_bits(fields.pop("q"), fields.pop("qh"))
    return fields


def _whole_six_bits(low_bits: NDArray[Any], high_bits: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Regroups Q6_K's quants. Each half of a block has four runs of 32.

    `q0`, `q1` and `q2` hold the first three runs, in the low six bits of each byte. The top two bits hold
    the fourth run's bits 2-3, 0-1 and 4-5.
    """
    runs = low_bits.view("V32")  # the nibbles of runs 0 and 2, and of runs 1 and 3, for each half
    pieces = (runs[:, ::2], runs[:, 1::2], as_items(high_bits))
    even, odd, high = (np.ascontiguousarray(piece).view(np.uint32) for piece in pieces)
    words = {
        "q0": even & 0x0F0F0F0F | (high & 0x03030303) << 4 | odd & 0xC0C0C0C0,
        "q1": odd & 0x0F0F0F0F | (high & 0x0C0C0C0C | odd & 0x30303030) << 2,
        "q2": even >> 4 & 0x0F0F0F0F | high & 0xF0F0F0F0,
    }
    return {name: each.view(np.uint8) for name, each in words.items()}


def kernel_block(kind: WeightType) -> np.dtype[Any]:
    """Returns the layout of one block of `kernel_fields`, with unsigned quants."""
    return _block_of(kernel_fields(kind, np.zeros(1, kind.block), signed=False))


def panel_block(kind: WeightType, *, signed: bool) -> np.dtype[Any]:
    """Returns the layout of one block of `panel_fields`."""
    return _block_of(panel_fields(kind, np.zeros(1, kind.block), signed=signed))


def _block_of(fields: dict[str, NDArray[Any]]) -> np.dtype[Any]:
    return np.dtype([(name, field.dtype, field.shape[1:]) for name, field in fields.items()])


def as_items(field: NDArray[Any]) -> NDArray[Any]:
    """Views each block's part of a field as one item, which NumPy copies several times as fast."""
    if field.ndim != 2 or field.strides[1] != field.itemsize:
        return field
    return field.view(f"V{field.shape[1] * field.itemsize}")
