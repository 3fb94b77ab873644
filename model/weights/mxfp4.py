"""Reads MXFP4 as safetensors hold it, where the blocks' nibbles and their scales are two tensors of bytes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import MXFP4, Bytes
from octavo.model.weights.types.fields import as_items

_NIBBLE_BYTES = MXFP4.block_size // 2  # in a block
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def matrices(blocks: Tensor, scales: Tensor | None, outputs: slice, source: Path) -> list[Tensor]:
    """Gives some outputs of each matrix in a stack.

    `scales` is [matrices, outputs, blocks], and `blocks` has the same axes and then one of 16 bytes.
    """
    if scales is None:
        raise ModelError(source, f"missing the scales of tensor {blocks.name}")
    is_bytes = blocks.type.name == scales.type.name == "U8"
    if not is_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _NIBBLE_BYTES):
        raise ModelError(source, f"damaged: tensors {blocks.name} and {scales.name} are not a stack of MXFP4")
    count, rows, row_blocks = scales.shape

    def read_rows(start: int, stop: int) -> Bytes:
        return blocks.read(start * row_blocks, stop * row_blocks).reshape(stop - start, -1)

    nibbles = replace(blocks, shape=(count, rows, row_blocks * _NIBBLE_BYTES), read=read_rows)
    kept = np.arange(rows)[outputs]
    return [
        _joined(nibbles.matrix_at(n).select(kept), scales.matrix_at(n).select(kept)) for n in range(count)
    ]


def _joined(nibbles: Tensor, scales: Tensor) -> Tensor:
    """Makes a matrix of GGML's blocks."""

    def read(start: int, stop: int) -> Bytes:
        exponents = scales.read(start, stop).reshape(-1)
        blocks = np.empty(len(exponents), MXFP4.block)
        blocks["e"] = exponents
        as_items(blocks["q"])[:] = as_items(_in_ggml_order(nibbles.read(start, stop)))
        return blocks.view(np.uint8).reshape(stop - start, -1)

    return Tensor(nibbles.name, MXFP4, (scales.rows, scales.columns * MXFP4.block_size), read)


def _in_ggml_order(packed: Bytes) -> Bytes:
    """Reorders each block's nibbles, so that byte j holds weights j and j + 16, and not 2j and 2j + 1."""
    halves = packed.reshape(-1).view("<u8")  # sixteen weights each
    first = halves[0::2].copy()
    second = halves[1::2].copy()
    # This swaps the odd weights of the first half with the even ones of the second.
    difference = (first >> np.uint64(4) ^ second) & _LOW_NIBBLES
    first ^= difference << np.uint64(4)
    second ^= difference
    pairs = second.view(np.uint8).astype("<u2")
    pairs <<= 8
    pairs |= first.view(np.uint8)
    return pairs.view(np.uint8).reshape(-1, _NIBBLE_BYTES)
