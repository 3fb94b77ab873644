"""The command in a pseudo-terminal, and the screen that a user would see."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pexpect
import pyte

from tests.support.servers import eventually

OCTAVO = [sys.executable, "-m", "octavo"]


def run(*arguments, sent=b"", **variables):
    """Runs the command with pipes for all three streams, and returns its status, output and errors."""
    command = [*OCTAVO, *map(str, arguments)]
    environment = os.environ | variables
    done = subprocess.run(command, input=sent, capture_output=True, env=environment, timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Terminal:
    def __init__(self, process):
        self.process = process
        self.raw = ""
        self._screen = pyte.Screen(150, 200)
        self._screen.write_process_input = process.send  # answers when asked where the cursor is
        self._stream = pyte.Stream(self._screen)

    @property
    def text(self):
        try:
            new = self.process.read_nonblocking(1 << 16, timeout=0.02)
            self.raw += new
            self._stream.feed(new)
        except (pexpect.TIMEOUT, pexpect.EOF):
            pass
        return "\n".join(line.rstrip() for line in self._screen.display).strip()

    def wait_for(self, wanted, times=1):
        eventually(lambda: self.text.count(wanted) >= times)

    def type(self, keys, until=None):
        """Waits for an empty prompt and types the keys. Returns once `until` is on the screen once more."""
        eventually(lambda: self.text.endswith("\n>"))
        before = until and self.text.count(until)
        self.process.send(keys)
        if until:
            self.wait_for(until, before + 1)

    def exit_status(self):
        eventually(lambda: self.text is not None and not self.process.isalive())
        return self.process.exitstatus


def _reset_signals():
    """Resets the terminal's signals, which a test run in the background ignores and would pass on so."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def spawned(program, *arguments, **variables):
    process = pexpect.spawn(
        program,
        list(map(str, arguments)),
        env=os.environ | {"TERM": "xterm-256color", **variables},
        encoding="utf-8",
        dimensions=(200, 150),
        preexec_fn=_reset_signals,
    )
    process.delaybeforesend = None
    try:
        yield Terminal(process)
    finally:
        process.close(force=True)


def in_terminal(*arguments, **variables):
    return spawned(*OCTAVO, *arguments, **variables)
