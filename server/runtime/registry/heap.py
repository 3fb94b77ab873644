"""Has the C library give freed memory back to the system. Only glibc needs to be asked, or can be."""

import ctypes
from contextlib import suppress

# The parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_KEPT_BYTES = 16_000_000  # with less, repacking would fault its temporaries in again for each block of rows
_MAPPED_BYTES = 32_000_000  # about the most that glibc would come to by itself


def trim_heap() -> None:
    """Gives back the free pages within the heap."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def limit_kept_memory() -> None:
    """Bounds the free memory at the end of each thread's heap, which `trim_heap` does not reach.

    Otherwise each may keep 64 MB, and every load has new threads. This holds for the whole process.
    """
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)  # setting the other stops this one from adapting
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
