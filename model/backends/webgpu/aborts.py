"""When a driver loses its device, wgpu aborts the process. Python cannot catch that, but it can say why."""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGACTION_BYTES = 256  # more than the structure takes anywhere


class AbortNotice:
    """The handler is a C callback, since one from `signal` would run only after the process had ended."""

    # The process has one handler, so notices that overlapped could put back one that has been freed.
    _turn = threading.RLock()

    def __init__(self, text: str) -> None:
        line = f"{text}\n".encode(errors="replace")
        self._libc = ctypes.CDLL(None)
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: os.write(2, line))

    @contextmanager
    def posted(self) -> Iterator[None]:
        earlier = ctypes.create_string_buffer(_SIGACTION_BYTES)
        with self._turn:
            self._libc.sigaction(signal.SIGABRT, None, earlier)
            try:
                self._libc.signal(signal.SIGABRT, self._handler)
                yield
            finally:
                self._libc.sigaction(signal.SIGABRT, earlier, None)
