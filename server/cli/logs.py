"""The server's log, on standard error, as text or as JSON lines."""

import contextlib
import json
import logging
import os
import queue
import threading
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime

_MAX_QUEUED_LINES = 10_000
_CLOSE_TIMEOUT_SECONDS = 2


class _Formatter(logging.Formatter):
    """Formats a record as one entry, with any structured `fields` that were given as its `extra`."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = super().format(record)
        fields = getattr(record, "fields", {})
        if self._as_json:
            entry = {"time": timestamp, "level": record.levelname.lower(), "message": message}
            return json.dumps(entry | fields)
        pairs = [f"{name}={value}" for name, value in fields.items()]
        return " ".join([timestamp, record.levelname, message, *pairs])


class _BackgroundHandler(logging.Handler):
    """Writes on a thread of its own. If nobody reads the log, lines are lost and the server goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_lines, name="octavo-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MAX_QUEUED_LINES:
            try:
                self._lines.put(self.format(record))
            except Exception:
                self.handleError(record)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        super().close()

    def _write_lines(self) -> None:
        for line in iter(self._lines.get, None):
            data = f"{line}\n".encode(errors="backslashreplace")
            # It bypasses sys.stderr, whose lock would hold up the exit.
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


@contextlib.contextmanager
def logging_as(log_format: str, level: str) -> Iterator[None]:
    """Sets up the server's logging for the block. Other libraries log only warnings and errors."""
    with contextlib.closing(_BackgroundHandler()) as handler:
        handler.setFormatter(_Formatter(log_format == "json"))
        level_number = logging.getLevelNamesMapping()[level.upper()]
        logging.basicConfig(handlers=[handler], level=max(logging.WARNING, level_number), force=True)
        logging.getLogger("octavo").setLevel(level_number)
        logging.captureWarnings(True)
        warnings.filterwarnings("ignore", module=r"PIL\.")  # those are about clients' files
        yield
