"""The prefix cache on disk: which pages it has, and which are evicted when it is full."""

from collections import OrderedDict
from hashlib import sha256
from pathlib import Path

from octavo import __version__
from octavo.model.backends import Backend
from octavo.server.scheduling.caches.page_files import HEADER_BYTES, PageFiles

_BYTES_LOADED_IN_A_STEP = 32 << 20  # some tens of milliseconds


class DiskCache:
    """A `PageStore`, for the engine's thread.

    A file's name stands for the tokens and for all else that made its bits. So the files of another model
    or version are never asked for. They count against the cap, and are evicted like any unused file.
    """

    def __init__(self, folder: Path, cap: int, backend: Backend) -> None:
        self._backend = backend
        self._cap = cap
        self._page_bytes = len(backend.read_slot("full", 0))
        self._identity = __version__.encode() + backend.fingerprint()
        self.loads_per_step = max(1, _BYTES_LOADED_IN_A_STEP // self._page_bytes)
        self._files = PageFiles(folder)
        self._sizes = self._files.scan()
        self._idle = OrderedDict.fromkeys(self._sizes)  # held by no sequence, least recently used first
        self.bytes = sum(self._sizes.values())
        self.loaded = 0
        self._make_room(0)

    def __contains__(self, key: bytes) -> bool:
        return self._name(key) in self._sizes

    def load(self, key: bytes, page: int) -> bool:
        name = self._name(key)
        if (contents := self._files.read(name, self._page_bytes)) is None:
            self._remove(name)
            return False
        self._backend.write_slot("full", page, contents)
        self.loaded += 1
        return True

    def hold(self, key: bytes, page: int) -> None:
        while not self._files.failed.empty():
            self._remove(self._files.failed.get())
        name = self._name(key)
        size = HEADER_BYTES + self._page_bytes
        if name in self._sizes:
            self._idle.pop(name, None)
        elif self._files.can_queue(size) and self._make_room(size):
            self._files.write(name, self._backend.read_slot("full", page))
            self._sizes[name] = size
            self.bytes += size

    def release(self, key: bytes) -> None:
        if (name := self._name(key)) in self._sizes:
            self._idle[name] = None
            self._files.touch(name)

    def close(self) -> None:
        self._files.close()

    def _name(self, key: bytes) -> str:
        return sha256(self._identity + key).hexdigest()

    def _make_room(self, size: int) -> bool:
        """Evicts idle pages until this many bytes fit, and says whether they do.

        Held pages stay, so a prompt that is larger than the cap keeps its start, which is the useful part.
        """
        while self.bytes + size > self._cap and self._idle:
            self._remove(next(iter(self._idle)))
        return self.bytes + size <= self._cap

    def _remove(self, name: str) -> None:
        self.bytes -= self._sizes.pop(name, 0)
        self._idle.pop(name, None)
        self._files.remove(name)
