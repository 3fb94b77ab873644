"""Says why the process is ending when wgpu aborts it, as it does when a driver loses its device.

Python cannot catch or prevent the abort.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_libc = ctypes.CDLL(None)
# The process has one handler, which all threads and devices share.
_previous_action = ctypes.create_string_buffer(256)  # more than `struct sigaction` takes anywhere
_notices: list[bytes] = []
_lock = threading.Lock()


@contextmanager
def abort_notice(text: str) -> Iterator[None]:
    """Writes `text` to standard error if the process aborts during the block."""
    line = f"{text}\n".encode(errors="replace")
    with _lock:
        _notices.append(line)
        if len(_notices) == 1:
            _libc.sigaction(signal.SIGABRT, None, _previous_action)
            _libc.signal(signal.SIGABRT, _HANDLER)
    try:
        yield
    finally:
        with _lock:
            if len(_notices) == 1:
                _libc.sigaction(signal.SIGABRT, _previous_action, None)
            _notices.remove(line)


def _on_abort(signal_number: int) -> None:
    """Writes the notices, and raises the signal again for the previous handler.

    Merely returning would skip `faulthandler`, and would swallow a signal that a watchdog sent.
    """
    with suppress(OSError):
        os.write(2, b"".join(dict.fromkeys(_notices)))
    _libc.sigaction(signal_number, _previous_action, None)
    signal.raise_signal(signal_number)


# A C callback, since a handler from `signal` would run only after the process had ended.
_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_abort)
