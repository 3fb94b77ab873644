"""The prefix cache on disk: which pages and states it has, and which are evicted when it is full."""

from collections import OrderedDict
from hashlib import sha256
from pathlib import Path

from octavo import __version__
from octavo.model.backends import Backend
from octavo.model.plan.caches import CacheKind
from octavo.server.scheduling.caches.page_files import HEADER_BYTES, PageFiles

_BYTES_LOADED_IN_A_STEP = 32 << 20  # some tens of milliseconds


class DiskCache:
    """A `SlotStore` and a `RowStore`, for the engine's thread.

    A file's name stands for the tokens and for all else that made its bits. So the files of another model
    or version are never asked for. They count against the cap, and are evicted like any unused file.
    """

    def __init__(self, folder: Path, cap: int, backend: Backend, tower_fingerprint: bytes = b"") -> None:
        self._backend = backend
        self._cap = cap
        self._slot_bytes: dict[CacheKind, int] = {}
        self._identity = __version__.encode() + backend.fingerprint() + tower_fingerprint
        self.bytes_per_step = _BYTES_LOADED_IN_A_STEP
        self._files = PageFiles(folder)
        self._sizes = self._files.scan()
        self._idle = OrderedDict.fromkeys(self._sizes)  # held by no sequence, least recently used first
        self.bytes = sum(self._sizes.values())
        self.loaded = 0
        self._make_room(0)

    def has(self, kind: CacheKind, key: bytes) -> bool:
        return self._name(kind, key) in self._sizes

    def load(self, kind: CacheKind, key: bytes, slot: int) -> bool:
        name = self._name(kind, key)
        if (contents := self._files.read(name, self._bytes_of(kind))) is None:
            self._remove(name)
            return False
        self._backend.write_slot(kind, slot, contents)
        self.loaded += 1
        return True

    def hold(self, kind: CacheKind, key: bytes, slot: int) -> None:
        while not self._files.failed.empty():
            self._remove(self._files.failed.get())
        name = self._name(kind, key)
        size = HEADER_BYTES + self._bytes_of(kind)
        if name in self._sizes:
            self._idle.pop(name, None)
        elif size <= self._cap and self._files.can_queue() and self._make_room(size):
            self._files.write(name, self._backend.read_slot(kind, slot))
            self._sizes[name] = size
            self.bytes += size

    def release(self, kind: CacheKind, key: bytes) -> None:
        if (name := self._name(kind, key)) in self._sizes:
            self._idle[name] = None
            self._files.touch(name)

    def read_rows(self, key: bytes, size: int) -> bytes | None:
        if (name := self._name_of_rows(key)) not in self._sizes:
            return None
        if (rows := self._files.read(name, size)) is None:
            self._remove(name)
        else:
            self._idle.move_to_end(name)
            self._files.touch(name)
        return rows

    def write_rows(self, key: bytes, rows: bytes) -> None:
        name = self._name_of_rows(key)
        size = HEADER_BYTES + len(rows)
        if (
            name not in self._sizes
            and size <= self._cap
            and self._files.can_queue()
            and self._make_room(size)
        ):
            self._files.write(name, rows)
            self._sizes[name] = size
            self._idle[name] = None
            self.bytes += size

    def close(self) -> None:
        self._files.close()

    def _name(self, kind: CacheKind, key: bytes) -> str:
        # The window decides which layers have which kind, and so what a slot holds.
        layout = f"{kind} {self._backend.capacity.window}".encode()
        return sha256(self._identity + layout + key).hexdigest()

    def _name_of_rows(self, key: bytes) -> str:
        return sha256(self._identity + b"rows" + key).hexdigest()

    def _bytes_of(self, kind: CacheKind) -> int:
        if kind not in self._slot_bytes:
            self._slot_bytes[kind] = len(self._backend.read_slot(kind, 0))
        return self._slot_bytes[kind]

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
