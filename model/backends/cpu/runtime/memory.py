"""Memory for native code: aligned, zeroed, on huge pages where there are any, and untouched until used."""

import contextlib
import math
import mmap
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from octavo.model.backends.cpu.alignment import CACHE_LINE, round_up

_MAPPING_BYTES = 64 << 20


class Allocator(Protocol):
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]: ...


class Arena:
    """Cuts arrays from large memory mappings. A mapping is freed with the last of its arrays."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size % mmap.PAGESIZE == 0:  # so that a cache can give its slots back to the system
            self._free = self._free[-self._free.ctypes.data % mmap.PAGESIZE :]
        if size > len(self._free):
            self._free = _map(max(size, _MAPPING_BYTES))
        array = self._free[:size]
        self._free = self._free[round_up(size, CACHE_LINE) :]
        return array.view(dtype).reshape(shape)


def _map(size: int) -> NDArray[np.uint8]:
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot reserve {size:,} bytes") from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not always
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
