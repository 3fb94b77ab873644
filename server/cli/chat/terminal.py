"""Sets the terminal's mode during a chat, and restores it afterwards."""

import os
import signal
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prompt_toolkit.utils import is_dumb_terminal

_SUSPEND_AND_EXIT_SIGNALS = (signal.SIGTSTP, signal.SIGQUIT, signal.SIGTERM)


def defer_input() -> None:
    """Turns off echo and line editing for the length of a reply.

    Keys and pastes then reach the next prompt as they were typed, and stay out of the reply's text.
    """
    mode = termios.tcgetattr(sys.stdin)
    mode[0] &= ~termios.ICRNL  # the input flags
    mode[3] &= ~(termios.ECHO | termios.ICANON)  # the local flags
    _set_mode(mode, bracketed_paste=True)


@contextmanager
def restoring_mode() -> Iterator[None]:
    """Gives the shell its terminal back as it was, also when a signal suspends or ends the program."""
    original_mode = termios.tcgetattr(sys.stdin)

    def on_signal(number: int, _: object) -> None:
        chat_mode = termios.tcgetattr(sys.stdin)
        _set_mode(original_mode, bracketed_paste=False)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)  # this returns only after Ctrl-Z, when the program is resumed
        signal.signal(number, on_signal)
        _set_mode(chat_mode, bracketed_paste=True)

    handled = [number for number in _SUSPEND_AND_EXIT_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in handled:
            signal.signal(number, on_signal)
        yield
    finally:
        _set_mode(original_mode, bracketed_paste=False)
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _set_mode(mode: list[Any], *, bracketed_paste: bool) -> None:
    with suppress(OSError, termios.error):  # the terminal has hung up
        if os.tcgetpgrp(0) != os.getpgrp():  # in the background, a change would stop the program
            return
        termios.tcsetattr(0, termios.TCSANOW, mode)
        if os.isatty(2) and not is_dumb_terminal():
            # It bypasses sys.stderr, which a signal may find in the middle of a write.
            os.write(2, b"\x1b[?2004h" if bracketed_paste else b"\x1b[?2004l")
