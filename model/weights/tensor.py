"""A tensor that is read on demand, some rows at a time.

A back end pulls rows through any conversions straight into its own layout, so weights exist once in memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from octavo.model.errors import ModelError
from octavo.model.weights.types import F32, Bytes, Floats, WeightType


@dataclass(frozen=True, eq=False)
class Tensor:
    """Matrices are [outputs, inputs], and a vector is one row. Ops that share a weight share the object."""

    name: str  # as its file spells it
    type: WeightType
    shape: tuple[int, ...]
    read: Callable[[int, int], Bytes] = field(repr=False)  # rows start..stop -> [rows, bytes]; thread-safe
    indivisible: bool = False  # reading some rows costs as much as reading all

    @classmethod
    def in_file(
        cls, name: str, kind: WeightType, shape: tuple[int, ...], path: Path, offset: int
    ) -> "Tensor":
        """Checks that the file holds all of the tensor."""
        if not shape or min(shape) < 1 or shape[-1] % kind.block_size:
            raise ModelError(path, f"damaged: tensor {name} cannot be {kind.name} of shape {list(shape)}")
        end, size = offset + kind.nbytes(math.prod(shape)), path.stat().st_size
        if end > size:
            raise ModelError(path, f"truncated: it has {size:,} bytes, but tensor {name} ends at {end:,}")
        row_bytes = kind.nbytes(shape[-1])

        def read(start: int, stop: int) -> Bytes:
            # Not a memory map, whose pages would count against the process beside the repacked weights.
            rows = np.empty((stop - start, row_bytes), np.uint8)
            with path.open("rb") as file:
                file.seek(offset + start * row_bytes)
                if file.readinto(rows.data) != rows.size:
                    raise ModelError(path, f"truncated while tensor {name} was being read")
            return rows

        return cls(name, kind, shape, read)

    @classmethod
    def of(cls, name: str, values: Floats) -> "Tensor":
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
        return self.type.decode(self.read(0, self.rows)).reshape(self.shape)

    def converted(self, kind: WeightType) -> "Tensor":
        if kind == self.type:
            return self
        return replace(self, type=kind, read=lambda a, b: kind.encode(self.type.decode(self.read(a, b))))

    def select(self, order: NDArray[np.intp]) -> "Tensor":
        """The outputs listed in `order`: rows of a matrix, or elements of a bias."""
        if len(self.shape) == 1:
            return replace(self, shape=(len(order),), read=lambda *_: _bytes(self._elements()[:, order]))

        def read(start: int, stop: int) -> Bytes:
            wanted = order[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        return replace(self, shape=(len(order), self.columns), read=read)

    def inputs(self, span: range) -> "Tensor":
        """Some columns of a matrix, in whole blocks."""
        assert span.start % self.type.block_size == span.stop % self.type.block_size == 0
        kept = slice(self.type.nbytes(span.start), self.type.nbytes(span.stop))
        return replace(self, shape=(self.rows, len(span)), read=lambda a, b: self.read(a, b)[:, kept].copy())

    def part(self, number: int) -> "Tensor":
        """One matrix of a stack of them."""
        first = number * self.shape[1]
        return replace(
            self, shape=self.shape[1:], read=lambda start, stop: self.read(first + start, first + stop)
        )

    def transposed(self) -> "Tensor":
        def read(start: int, stop: int) -> Bytes:
            return _bytes(self._elements()[:, start:stop].T)

        return replace(self, shape=self.shape[::-1], read=read, indivisible=True)

    def _elements(self) -> NDArray[np.unsignedinteger]:
        """[rows, columns], undecoded."""
        if not self.type.is_float:
            raise ModelError(self.name, f"unsupported: this tensor must be a float, not {self.type.name}")
        return self.read(0, self.rows).view(f"u{self.type.block.itemsize}")


def _bytes(elements: NDArray[np.unsignedinteger]) -> Bytes:
    return np.ascontiguousarray(elements).view(np.uint8)
