"""Reads a binary header. Every count is held against the bytes that are left before anything is allocated."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.formats.files import opened


class Cursor:
    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self.path = path
        self.position = 0
        self.size = len(data)
        self._data = data

    def expect(self, size: int) -> None:
        """Refuses the file unless it has `size` more bytes."""
        if not 0 <= size <= self.size - self.position:
            cause = f"truncated or damaged: it has {self.size:,} bytes, and its header needs more"
            raise ModelError(self.path, cause)

    def take(self, size: int) -> bytes:
        self.expect(size)
        self.position += size
        return self._data[self.position - size : self.position]

    def numbers(self, code: str, count: int = 1) -> list[Any]:
        """Reads little-endian numbers. `code` is one of the struct module's."""
        raw = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", raw))

    def length_prefixed(self) -> bytes:
        """Reads bytes that follow their own 32-bit length."""
        return self.take(int.from_bytes(self.take(4), "little"))

    def strings(self, count: int) -> list[str]:
        """Reads strings that each follow their 64-bit length, in one loop, since a vocabulary has so many."""
        self.expect(8 * count)
        data = self._data
        end = self.position
        strings = []
        for _ in range(count):
            start = end + 8
            end = start + int.from_bytes(data[end:start], "little")
            if end > self.size:
                break
            strings.append(data[start:end].decode(errors="replace"))
        self.expect(end - self.position)
        self.position = end
        return strings


@contextmanager
def cursor_in(path: Path) -> Iterator[Cursor]:
    with opened(path) as file:
        if not file.peek():  # an empty file cannot be mapped
            raise ModelError(path, "truncated: it is empty")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Cursor(path, data)
