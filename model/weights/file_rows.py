"""The rows of a tensor as they lie in a file."""

import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.weights.types import Bytes


@dataclass(frozen=True)
class FileRows:
    """Reads a range of rows when it is called, as [rows, bytes]."""

    name: str
    path: Path
    offset: int
    row_bytes: int

    def __call__(self, start: int, stop: int) -> Bytes:
        # It avoids mmap, whose pages would count against the process beside the repacked weights.
        rows = np.empty((stop - start, self.row_bytes), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.row_bytes)
            if file.readinto(rows.data) != rows.size:
                raise self._truncated()
        return rows

    def mapped(self, count: int) -> Bytes:
        """Maps so many rows into memory. The system reads a row when it is used, and may drop it again."""
        end = self.offset + count * self.row_bytes
        start = self.offset - self.offset % mmap.ALLOCATIONGRANULARITY
        if self.path.stat().st_size < end:
            raise self._truncated()
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), end - start, access=mmap.ACCESS_READ, offset=start)
        mapping.madvise(mmap.MADV_RANDOM)  # or each row would bring its neighbours in from the disk
        return np.frombuffer(mapping, np.uint8, offset=self.offset - start).reshape(count, self.row_bytes)

    def _truncated(self) -> ModelError:
        return ModelError(self.path, f"truncated while tensor {self.name} was being read")
