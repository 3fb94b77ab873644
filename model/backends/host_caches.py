"""The contents of caches that lie in this process's memory."""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from octavo.model.plan.batch import Capacity
from octavo.model.plan.caches import Cache, CacheKind
from octavo.model.weights.types import Bytes

_LIBC = ctypes.CDLL(None)
_GIVE_BACK = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE


def _untouched_zeros(slots: int, slot_bytes: int) -> Bytes:
    mapping = mmap.mmap(-1, slots * slot_bytes, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(mapping, np.uint8).reshape(slots, slot_bytes)


class HostCaches:
    """Has an array of [slots, bytes] for each cache. A slot takes memory only once it has been written."""

    def __init__(self, capacity: Capacity, zeros: Callable[[int, int], Bytes] = _untouched_zeros) -> None:
        self._capacity = capacity
        self._zeros = zeros
        self._arrays: dict[CacheKind, list[Bytes]] = defaultdict(list)
        self._transient: dict[Cache, Bytes] = {}
        self._with_holes: set[CacheKind] = set()

    def allocate(self, cache: Cache) -> Bytes:
        if cache in self._transient:
            return self._transient[cache]
        kind = self._capacity.kind_of(cache)
        assert self._capacity.slots(kind), f"the capacity has no slots for a {kind} cache"
        array = self._zeros(self._capacity.slots(kind), cache.slot_bytes)
        if kind == "window":  # a layer's window is often smaller than one huge page
            _refuse_huge_pages(array)
        self._arrays[kind].append(array)
        if not self._capacity.keeps_caches:
            self._transient[cache] = array
        return array

    def read(self, kind: CacheKind, slot: int) -> bytes:
        return b"".join([array[slot].data for array in self._arrays[kind]])

    def write(self, kind: CacheKind, slot: int, contents: bytes) -> None:
        rest = np.frombuffer(contents, np.uint8)
        for array in self._arrays[kind]:
            array[slot] = rest[: array.shape[1]]
            rest = rest[array.shape[1] :]

    def discard(self, kind: CacheKind, slot: int) -> None:
        """Gives a slot's memory back to the system."""
        for array in self._arrays[kind]:
            if kind not in self._with_holes:  # or Linux would fill the holes again, to make huge pages
                _refuse_huge_pages(array)
            _advise(array[slot], _GIVE_BACK)
        self._with_holes.add(kind)


def _refuse_huge_pages(array: Bytes) -> None:
    if sys.platform == "linux":
        _advise(array, mmap.MADV_NOHUGEPAGE)


def _advise(array: Bytes, advice: int) -> None:
    """Calls madvise on the system's pages that lie wholly within the array."""
    start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (array.ctypes.data + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
