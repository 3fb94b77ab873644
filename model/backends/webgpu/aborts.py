"""When a driver loses its device, wgpu aborts the process. Python cannot catch that, but it can say why."""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_libc = ctypes.CDLL(None)
# The process has one handler, which all threads and devices share.
_earlier = ctypes.create_string_buffer(256)  # more than `struct sigaction` takes anywhere
_notices: list[bytes] = []
_changing = threading.Lock()


@contextmanager
def abort_notice(text: str) -> Iterator[None]:
    """If the process aborts during the block, it first writes `text` to standard error."""
    line = f"{text}\n".encode(errors="replace")
    with _changing:
        _notices.append(line)
        if len(_notices) == 1:
            _libc.sigaction(signal.SIGABRT, None, _earlier)
            _libc.signal(signal.SIGABRT, _HANDLER)
    try:
        yield
    finally:
        with _changing:
            if len(_notices) == 1:
                _libc.sigaction(signal.SIGABRT, _earlier, None)
            _notices.remove(line)


def _tell_and_pass_on(number: int) -> None:
    """Merely returning would skip `faulthandler`, and would swallow a signal that a watchdog sent."""
    with suppress(OSError):
        os.write(2, b"".join(dict.fromkeys(_notices)))
    _libc.sigaction(number, _earlier, None)
    signal.raise_signal(number)


# A C callback, since a handler from `signal` would run only after the process had ended.
_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_tell_and_pass_on)
