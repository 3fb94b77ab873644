"""A folder with a file for each KV page or state. Changes are made in order, on a thread of their own.

A file is MAGIC, a CRC-32 of its own name and the page, and the page. So one that is damaged, cut short by a
power failure, or copied from another name reads as absent.
"""

import contextlib
import logging
import os
import queue
import re
import stat
import threading
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from octavo.server.errors import SettingsError

log = logging.getLogger("octavo")

MAGIC = b"OctavoKV"
HEADER_BYTES = len(MAGIC) + 4
_PAGE = re.compile(r"[0-9a-f]{64}")
_UNFINISHED = re.compile(r"[0-9a-f]{64}\.[0-9]+\.tmp")
_MOST_UNWRITTEN_BYTES = 256 << 20
_CLOSING_SECONDS = 4
_SECONDS_BETWEEN_WARNINGS = 600


def private_folder(parent: Path) -> Path:
    """Makes the folder of pages, for this user alone.

    Pages give away the prompts that made them, and a forged one changes answers.
    """
    folder = parent / "pages"
    try:
        _make(folder)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise SettingsError("--kv-cache-dir:", f"{folder} must be a folder of your own, and not a link")
        folder.chmod(0o700)
    except OSError as error:
        raise SettingsError("--kv-cache-dir:", f"cannot use {error.filename}: {error.strerror}") from None
    return folder


class PageFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._warned_at = -float("inf")
        self._unwritten: dict[str, bytes] = {}
        # Two totals, so that each has only one thread that writes it.
        self._queued_bytes = 0
        self._done_bytes = 0
        # The names whose files were not written, or have gone.
        self.failed: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._changes: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="octavo-pages", daemon=True)
        self._thread.start()

    def scan(self) -> dict[str, int]:
        """Lists each file's size, least recently used first, and deletes what a crash left half written."""
        found = []
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError):  # another server may be at work here
                if _UNFINISHED.fullmatch(path.name):
                    path.unlink()
                elif _PAGE.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found.append((status.st_mtime_ns, path.name, status.st_size))
        return {name: size for _, name, size in sorted(found)}

    def read(self, name: str, size: int) -> bytes | None:
        if (page := self._unwritten.get(name)) is not None:
            return page
        try:
            with (self._folder / name).open("rb") as file:
                header = file.read(HEADER_BYTES)
                page = file.read(size + 1)
        except OSError:
            return None
        return page if len(page) == size and header == _header(name, page) else None

    def can_queue(self) -> bool:
        """Says whether another page may wait to be written."""
        return self._queued_bytes - self._done_bytes < _MOST_UNWRITTEN_BYTES

    def write(self, name: str, page: bytes) -> None:
        self._unwritten[name] = page
        self._queued_bytes += len(page)
        self._changes.put(partial(self._write, name, page))

    def touch(self, name: str) -> None:
        self._changes.put(partial(self._touch, name, time.time_ns()))

    def remove(self, name: str) -> None:
        self._changes.put((self._folder / name).unlink)

    def close(self) -> None:
        self._changes.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        for change in iter(self._changes.get, None):
            with contextlib.suppress(OSError):  # the file is gone already
                change()

    def _touch(self, name: str, now: int) -> None:
        try:
            os.utime(self._folder / name, ns=(now, now))
        except FileNotFoundError:
            self.failed.put(name)

    def _write(self, name: str, page: bytes) -> None:
        unfinished = self._folder / f"{name}.{os.getpid()}.tmp"
        try:
            if not self._folder.exists():  # somebody has cleared the cache
                _make(self._folder)
            with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines((_header(name, page), page))
            unfinished.replace(self._folder / name)
        except OSError as error:
            self.failed.put(name)
            if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = time.monotonic()
                log.warning("KV pages are not being saved in %s: %s", self._folder, error.strerror)
            unfinished.unlink()
        finally:
            self._unwritten.pop(name, None)
            self._done_bytes += len(page)


def _make(folder: Path) -> None:
    for each in (folder.parent, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)


def _header(name: str, page: bytes) -> bytes:
    return MAGIC + zlib.crc32(page, zlib.crc32(name.encode())).to_bytes(4, "little")
