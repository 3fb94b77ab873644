"""Lays weights out on the device, still quantized, and uploads them.

A row is a run of 16-byte vectors. Each field of the weight type's block has its own region of the row, as in
the cpu back end's panels, so that one aligned load fetches sixteen integers.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.backends.webgpu.kernels import ceil_div, padded
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes, WeightType
from octavo.model.weights.types.blocks import IQ4_LEVELS, MXFP4_LEVELS
from octavo.model.weights.types.fields import kernel_block, kernel_fields

_UPLOAD_WEIGHTS = 1 << 21  # weights converted at a time
_MAX_UNFLUSHED_BYTES = 1 << 26  # bytes that may wait in the driver's staging memory


class Coding(NamedTuple):
    """How a weight type packs its integers, and what they stand for."""

    low: tuple[int, int]  # the low bits: how many, and the bytes over which they are interleaved
    high: tuple[int, int] | None = None  # the same for the high bits, if they are stored apart
    zero: int = 0  # the zero point
    table: tuple[int, ...] = ()  # or else a codebook of sixteen signed bytes, in four words


_IQ4 = Coding((4, 16), table=tuple(IQ4_LEVELS.view("<u4").tolist()))
_CODINGS = {
    "Q8_0": Coding((8, 16), zero=128),
    "Q4_0": Coding((4, 16), zero=8),
    "Q4_1": Coding((4, 16)),
    "Q5_0": Coding((4, 16), zero=16),
    "Q5_1": Coding((4, 16)),
    "Q2_K": Coding((2, 32)),
    "Q3_K": Coding((2, 32), (1, 32), zero=4),
    "Q4_K": Coding((4, 32)),
    "Q5_K": Coding((4, 32), (1, 32)),
    "Q6_K": Coding((4, 64), (2, 32), zero=32),
    "IQ4_NL": _IQ4,
    "IQ4_XS": _IQ4,
    "MXFP4": Coding((4, 16), table=tuple(MXFP4_LEVELS.view("<u4").tolist())),
}


@dataclass(frozen=True)
class RowLayout:
    """Where each field of a weight type lies in one row of a matrix."""

    type: WeightType
    columns: int

    @property
    def coding(self) -> Coding | None:
        return None if self.type.is_float else _CODINGS[self.type.name]

    @property
    def units(self) -> int:
        """The number of runs of sixteen weights in a row, which is what a shader dequantizes at a time."""
        return padded(self.columns) // 16

    @cached_property
    def block(self) -> np.dtype[Any]:
        return kernel_block(self.type)

    @cached_property
    def starts(self) -> dict[str, int]:
        """Where each field's region starts, in vectors. The last entry, "end", is the row's length."""
        names = self.block.names or ()
        blocks = padded(self.columns) // self.type.block_size
        lengths = (ceil_div(blocks * self.block[name].itemsize, 16) for name in names)
        return dict(zip((*names, "end"), accumulate(lengths, initial=0), strict=True))

    @property
    def row_vectors(self) -> int:
        return self.starts["end"]

    def pack(self, rows: Bytes) -> Bytes:
        """Rearranges rows from their file's layout into this one."""
        packed = np.zeros((len(rows), 16 * self.row_vectors), np.uint8)
        blocks = rows.reshape(-1).view(self.type.block)
        for name, field in kernel_fields(self.type, blocks, signed=False).items():
            region = np.ascontiguousarray(field).view(np.uint8).reshape(len(rows), -1)
            packed[:, 16 * self.starts[name] :][:, : region.shape[1]] = region
        return packed


@dataclass(frozen=True)
class Piece:
    """As many rows of a matrix, or heads of a cache, as one binding holds."""

    memory: Memory
    bounds: Memory  # for the shader: the first row or head, and how many
    count: int


def allocate_pieces(
    gpu: Gpu, items: int, item_bytes: int, what: str, remedy: str = "a smaller model"
) -> list[Piece]:
    """Allocates rows or heads in as few bindings as hold them."""
    per_piece = max(1, gpu.max_binding_bytes // item_bytes)
    pieces = []
    for first in range(0, items, per_piece):
        count = min(per_piece, items - first)
        memory = gpu.zeros(count * item_bytes, what, remedy)
        bounds = gpu.upload(np.array([first, count], np.uint32), "bounds")
        pieces.append(Piece(memory, bounds, count))
    return pieces


class Weights:
    """The matrices on the device. Ops that share a tensor share its memory."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._unflushed = 0
        self._matrices: dict[tuple[Tensor, ...], list[Piece]] = {}

    def matrix(self, *stack: Tensor) -> list[Piece]:
        """Allocates one matrix for tensors of one type and shape, one below the other. `upload` fills it."""
        if stack not in self._matrices:
            row_bytes = 16 * RowLayout(stack[0].type, stack[0].columns).row_vectors
            rows = len(stack) * stack[0].rows
            self._matrices[stack] = allocate_pieces(self._gpu, rows, row_bytes, "a row's weights")
        return self._matrices[stack]

    def upload(self) -> None:
        """Reads, packs and sends every matrix.

        It comes last, so that a lack of memory or a faulty shader shows before the long wait.
        """
        for stack, pieces in self._matrices.items():
            layout = RowLayout(stack[0].type, stack[0].columns)
            done = 0
            for tensor in stack:
                step = tensor.rows if tensor.indivisible else 1 + _UPLOAD_WEIGHTS // tensor.columns
                for start in range(0, tensor.rows, step):
                    rows = layout.pack(tensor.read(start, min(start + step, tensor.rows)))
                    while len(rows):
                        index, at = divmod(done, pieces[0].count)
                        taken, rows = np.split(rows, [pieces[0].count - at])
                        self._send(pieces[index].memory, taken, at * rows.shape[1])
                        done += len(taken)

    def _send(self, memory: Memory, rows: Bytes, offset: int) -> None:
        self._gpu.write(memory, rows, offset)
        self._unflushed += rows.nbytes
        if self._unflushed > _MAX_UNFLUSHED_BYTES:
            self._unflushed = 0
            self._gpu.read([(memory, 0, 16)])  # waits for the writes, which frees their staging memory
