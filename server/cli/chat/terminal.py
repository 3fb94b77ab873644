"""The terminal's mode during a chat."""

import os
import signal
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prompt_toolkit.utils import is_dumb_terminal

_LEAVING = (signal.SIGTSTP, signal.SIGQUIT, signal.SIGTERM)


def hold_keys() -> None:
    """Keys and pastes then reach the next prompt as they were typed, and stay out of a reply's words."""
    mode = termios.tcgetattr(sys.stdin)
    mode[0] &= ~termios.ICRNL
    mode[3] &= ~(termios.ECHO | termios.ICANON)
    _set(mode, marks_pastes=True)


@contextmanager
def restored() -> Iterator[None]:
    """The shell gets the terminal back as it was, also when a signal suspends or ends the program."""
    usual = termios.tcgetattr(sys.stdin)

    def leave(number: int, _: object) -> None:
        ours = termios.tcgetattr(sys.stdin)
        _set(usual, marks_pastes=False)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)  # only Ctrl-Z comes back
        signal.signal(number, leave)
        _set(ours, marks_pastes=True)

    caught = [number for number in _LEAVING if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in caught:
            signal.signal(number, leave)
        yield
    finally:
        _set(usual, marks_pastes=False)
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def _set(mode: list[Any], *, marks_pastes: bool) -> None:
    with suppress(OSError, termios.error):  # the terminal has hung up
        if os.tcgetpgrp(0) != os.getpgrp():  # in the background, a change would stop the program
            return
        termios.tcsetattr(0, termios.TCSANOW, mode)
        if os.isatty(2) and not is_dumb_terminal():
            # Not sys.stderr, which a signal may find in the middle of a write.
            os.write(2, b"\x1b[?2004h" if marks_pastes else b"\x1b[?2004l")
