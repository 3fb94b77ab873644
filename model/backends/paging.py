"""Copies a KV page out of, and into, caches that lie in this process: one array for each attention op."""

from collections.abc import Iterable

import numpy as np

from octavo.model.weights.types import Bytes


def read_page(caches: Iterable[Bytes], page: int) -> bytes:
    return b"".join([cache[page].data for cache in caches])


def write_page(caches: Iterable[Bytes], page: int, contents: bytes) -> None:
    rest = np.frombuffer(contents, np.uint8)
    for cache in caches:
        size = cache[page].size
        cache[page] = rest[:size].reshape(cache.shape[1:])
        rest = rest[size:]
