"""How weights lie on the device, still quantized.

A row is a run of 16-byte vectors. Each field of the weight type's block has its own region of the row, as in
the cpu back end's panels, so that one aligned load fetches sixteen integers.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from octavo.model.backends.webgpu.gpu import Gpu, Memory
from octavo.model.backends.webgpu.kernels import padded
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import Bytes, WeightType
from octavo.model.weights.types.blocks import IQ4_LEVELS
from octavo.model.weights.types.fields import kernel_block, kernel_fields

_UPLOAD = 1 << 21  # weights converted at a time
_UNFLUSHED = 1 << 26  # bytes that may wait in the driver's staging memory


class Coding(NamedTuple):
    """A type's integers: their low and high bits as (width, span in bytes), and what they stand for."""

    low: tuple[int, int]
    high: tuple[int, int] | None = None
    zero: int = 0
    table: tuple[int, ...] = ()  # sixteen signed bytes, in four words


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
}


@dataclass(frozen=True)
class RowLayout:
    type: WeightType
    columns: int

    @property
    def coding(self) -> Coding | None:
        return None if self.type.is_float else _CODINGS[self.type.name]

    @property
    def units(self) -> int:
        """Of sixteen weights."""
        return padded(self.columns) // 16

    @cached_property
    def block(self) -> np.dtype[Any]:
        return kernel_block(self.type)

    @cached_property
    def starts(self) -> dict[str, int]:
        """Of each field's region and then of the next row, in vectors."""
        names, blocks = self.block.names or (), padded(self.columns) // self.type.block_size
        lengths = (-(-blocks * self.block[name].itemsize // 16) for name in names)
        return dict(zip((*names, "end"), accumulate(lengths, initial=0), strict=True))

    @property
    def row_vectors(self) -> int:
        return self.starts["end"]

    def pack(self, rows: Bytes) -> Bytes:
        packed = np.zeros((len(rows), 16 * self.row_vectors), np.uint8)
        for name, field in kernel_fields(
            self.type, rows.reshape(-1).view(self.type.block), signed=False
        ).items():
            region = np.ascontiguousarray(field).view(np.uint8).reshape(len(rows), -1)
            packed[:, 16 * self.starts[name] :][:, : region.shape[1]] = region
        return packed


@dataclass(frozen=True)
class Piece:
    """As many rows of a matrix, or heads of a cache, as one binding holds."""

    memory: Memory
    bounds: Memory  # the first, and how many
    count: int


def pieces(gpu: Gpu, count: int, item_bytes: int, what: str, way_out: str = "a smaller model") -> list[Piece]:
    most = max(1, gpu.binding_bytes // item_bytes)
    spans = [(first, min(most, count - first)) for first in range(0, count, most)]
    return [
        Piece(
            gpu.zeros(n * item_bytes, what, way_out),
            gpu.holding(np.array([first, n], np.uint32), "bounds"),
            n,
        )
        for first, n in spans
    ]


class Weights:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._unflushed = gpu, 0
        self._matrices: dict[tuple[Tensor, ...], list[Piece]] = {}

    def matrix(self, *stack: Tensor) -> list[Piece]:
        """Tensors of one type and shape, one below the other. `upload` fills it."""
        if stack not in self._matrices:
            row_bytes = 16 * RowLayout(stack[0].type, stack[0].columns).row_vectors
            self._matrices[stack] = pieces(
                self._gpu, len(stack) * stack[0].rows, row_bytes, "a row's weights"
            )
        return self._matrices[stack]

    def upload(self) -> None:
        """Last of all, so that a lack of memory or a faulty shader shows before the long wait."""
        for stack, parts in self._matrices.items():
            layout, done = RowLayout(stack[0].type, stack[0].columns), 0
            for tensor in stack:
                step = tensor.rows if tensor.indivisible else 1 + _UPLOAD // tensor.columns
                for start in range(0, tensor.rows, step):
                    rows = layout.pack(tensor.read(start, min(start + step, tensor.rows)))
                    while len(rows):
                        number, at = divmod(done, parts[0].count)
                        taken, rows = np.split(rows, [parts[0].count - at])
                        self._send(parts[number].memory, taken, at * rows.shape[1])
                        done += len(taken)

    def _send(self, memory: Memory, rows: Bytes, offset: int) -> None:
        self._gpu.write(memory, rows, offset)
        self._unflushed += rows.nbytes
        if self._unflushed > _UNFLUSHED:
            self._unflushed = 0
            self._gpu.read([(memory, 0, 16)])
