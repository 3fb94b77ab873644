"""The server's log, on standard error, as text or as JSON lines."""

import contextlib
import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

_MOST_UNWRITTEN_LINES, _CLOSING_SECONDS = 10_000, 2


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message, fields = super().format(record), getattr(record, "fields", {})
        if self._as_json:
            return json.dumps({"time": when, "level": record.levelname.lower(), "message": message, **fields})
        return " ".join([when, record.levelname, message, *(f"{k}={v}" for k, v in fields.items())])


class _Handler(logging.Handler):
    """Writes on a thread of its own. If nobody reads the log, lines are lost and the server goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="octavo-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MOST_UNWRITTEN_LINES:
            try:
                self._lines.put(self.format(record))
            except Exception:
                self.handleError(record)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_CLOSING_SECONDS)
        super().close()

    def _run(self) -> None:
        for line in iter(self._lines.get, None):
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):  # not through sys.stderr, whose lock would hold up the exit
                while data:
                    data = data[os.write(2, data) :]


@contextlib.contextmanager
def logging_as(form: str, level: str) -> Iterator[None]:
    with contextlib.closing(_Handler()) as handler:
        handler.setFormatter(_Formatter(form == "json"))
        logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _number(level)), force=True)
        logging.getLogger("octavo").setLevel(_number(level))
        logging.captureWarnings(True)
        yield


def _number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]
