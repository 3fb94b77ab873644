"""A lazy weight tensor, which is read on demand, some rows at a time.

A back end pulls rows through any conversions straight into its own layout, so weights exist once in memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from octavo.model.errors import ModelError
from octavo.model.weights.file_rows import FileRows
from octavo.model.weights.types import F32, Bytes, Floats, WeightType


@dataclass(frozen=True, eq=False)
class Tensor:
    """A weight's type and shape, and a function that reads its rows. Slices and conversions are lazy too.

    A matrix is [outputs, inputs], and a vector is one row. Ops that share a weight share the object.
    """

    name: str  # as it is in its file
    type: WeightType
    shape: tuple[int, ...]
    read: Callable[[int, int], Bytes] = field(repr=False)  # rows start..stop -> [rows, bytes]; thread-safe
    indivisible: bool = False  # reading some rows costs as much as reading all

    @classmethod
    def in_file(
        cls, name: str, kind: WeightType, shape: tuple[int, ...], path: Path, offset: int
    ) -> "Tensor":
        """Makes a tensor whose data is at an offset in a file, and checks that the file holds all of it."""
        if not shape or min(shape) < 1 or shape[-1] % kind.block_size:
            raise ModelError(path, f"damaged: tensor {name} cannot be {kind.name} of shape {list(shape)}")
        end = offset + kind.nbytes(math.prod(shape))
        size = path.stat().st_size
        if end > size:
            raise ModelError(path, f"truncated: it has {size:,} bytes, but tensor {name} ends at {end:,}")
        return cls(name, kind, shape, FileRows(name, path, offset, kind.nbytes(shape[-1])))

    @classmethod
    def from_array(cls, name: str, values: Floats) -> "Tensor":
        """Makes an F32 tensor from an array in memory."""
        raw = F32.encode(values.reshape(-1, values.shape[-1]))
        return cls(name, F32, values.shape, lambda start, stop: raw[start:stop])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.rows * self.columns)

    def values(self) -> Floats:
        """Reads the whole tensor, dequantized to float32."""
        return self.type.decode(self.read(0, self.rows)).reshape(self.shape)

    def gatherer(self) -> Callable[[NDArray[np.integer]], Bytes]:
        """Makes a function that reads the rows that it is given. Rows that lie in a file are mapped."""
        if isinstance(self.read, FileRows):
            return self.read.mapped(self.rows).__getitem__
        return lambda rows: np.concatenate([self.read(row, row + 1) for row in rows.tolist()])

    def converted(self, kind: WeightType) -> "Tensor":
        """Returns the tensor in another weight type. Rows are dequantized and quantized as they are read."""
        if kind == self.type:
            return self

        def read(start: int, stop: int) -> Bytes:
            return kind.encode(self.type.decode(self.read(start, stop)))

        return replace(self, type=kind, read=read)

    def select(self, order: NDArray[np.intp]) -> "Tensor":
        """Gathers the outputs that `order` lists: rows of a matrix, or elements of a bias."""
        if len(self.shape) == 1:
            return replace(self, shape=(len(order),), read=lambda *_: _as_bytes(self._elements()[:, order]))

        def read(start: int, stop: int) -> Bytes:
            wanted = order[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        return replace(self, shape=(len(order), self.columns), read=read)

    def slice_columns(self, span: range) -> "Tensor":
        """Slices the columns of a matrix. The span must cover whole blocks."""
        assert span.start % self.type.block_size == span.stop % self.type.block_size == 0
        kept = slice(self.type.nbytes(span.start), self.type.nbytes(span.stop))

        def read(start: int, stop: int) -> Bytes:
            return self.read(start, stop)[:, kept].copy()

        return replace(self, shape=(self.rows, len(span)), read=read)

    def matrix_at(self, number: int) -> "Tensor":
        """Takes one matrix from a stack of them, whose shape is [matrices, outputs, inputs]."""
        first_row = number * self.shape[1]

        def read(start: int, stop: int) -> Bytes:
            return self.read(first_row + start, first_row + stop)

        return replace(self, shape=self.shape[1:], read=read)

    def flattened(self) -> "Tensor":
        """Makes a matrix of a convolution's kernel, with a row for each output."""
        per_output = self.rows // self.shape[0]

        def read(start: int, stop: int) -> Bytes:
            return self.read(start * per_output, stop * per_output).reshape(stop - start, -1)

        return replace(self, shape=(self.shape[0], per_output * self.columns), read=read)

    def transposed(self) -> "Tensor":
        """Transposes a float matrix. Each read of the result reads all of the original."""

        def read(start: int, stop: int) -> Bytes:
            return _as_bytes(self._elements()[:, start:stop].T)

        return replace(self, shape=self.shape[::-1], read=read, indivisible=True)

    def _elements(self) -> NDArray[np.unsignedinteger]:
        """Reads all of a float tensor as [rows, columns] of raw bits."""
        if not self.type.is_float:
            raise ModelError(self.name, f"unsupported: this tensor must be a float, not {self.type.name}")
        return self.read(0, self.rows).view(f"u{self.type.block.itemsize}")


def _as_bytes(elements: NDArray[np.unsignedinteger]) -> Bytes:
    return np.ascontiguousarray(elements).view(np.uint8)
