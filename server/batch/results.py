"""A batch's output file, which is also the only record of how far the batch has come.

A result is appended as soon as it is known. Its `id` holds a digest of its request and one of the models'
settings. So a later run knows which lines are answered, and knows the results of another batch for what they
are. The file is never changed in place but at its end: any other change writes a new file and renames it.
"""

import codecs
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pydantic_core

from octavo.server.batch.lines import Line
from octavo.server.errors import RequestError, SettingsError
from octavo.server.protocol.replies import Json

_ID_PREFIX = "batch_req_"
_ID = re.compile(rf"{_ID_PREFIX}(?P<line>[0-9a-f]+)_(?P<models>[0-9a-f]+)")
_RESULT_START = f'{{"id":"{_ID_PREFIX}'.encode()


class Reply(NamedTuple):
    status: int
    request_id: str
    body: Json


class _Span(NamedTuple):
    offset: int
    length: int  # with the line's ending


class ResultFile:
    """The results so far. `open_results` makes one."""

    def __init__(self, path: Path, models: str, files: ExitStack) -> None:
        self._path = path
        self._models = models
        self._files = files
        self._file = self._open_locked(path)
        self._spans: dict[str, _Span] = {}  # by the digest of each answered line, in the file's order
        self.failures: dict[int, str] = {}  # this run's messages, by line number

    def __contains__(self, line: Line) -> bool:
        return line.digest in self._spans

    def __len__(self) -> int:
        return len(self._spans)

    def recover(self, lines: Sequence[Line]) -> None:
        """Keeps an earlier run's successes. It drops a torn last line, and failures, to be tried again."""
        wanted = {line.digest for line in lines}
        needs_rewriting = False
        end = 0
        self._file.seek(0)
        for number, raw in enumerate(self._file, 1):
            text = _stripped(raw)
            if not raw.endswith(b"\n") and _is_torn(text):
                break
            digest = self._answered_line(text, number, wanted) if text else None
            if digest is not None:
                self._spans[digest] = _Span(end, len(raw))
            needs_rewriting |= digest is None or raw != text + b"\n"
            end += len(raw)
        if needs_rewriting:
            self._rewrite(self._spans)
        else:
            self._file.truncate(end)

    def add_reply(self, line: Line, reply: Reply) -> None:
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        self._append(line, response, None if reply.status == 200 else reply.body["error"])

    def add_refusal(self, line: Line, error: RequestError) -> None:
        """Records why a line is not a request."""
        self._append(line, None, {"code": error.code, "message": error.message, "param": error.param})

    def finish(self, lines: Sequence[Line]) -> None:
        """Puts the results in the order of the lines, which must all have one."""
        order = [line.digest for line in lines]
        if order != list(self._spans):
            self._rewrite(order)
        os.fsync(self._file.fileno())

    def _append(self, line: Line, response: Json | None, error: Json | None) -> None:
        if error is not None:
            self.failures[line.number] = error["message"]
            code = error["code"] or error["type"]
            error = {"code": code, "message": error["message"], "param": error["param"], "line": line.number}
        result_id = f"{_ID_PREFIX}{line.digest}_{self._models}"
        result = {"id": result_id, "custom_id": line.custom_id, "response": response, "error": error}
        text = _to_line(result)
        self._spans[line.digest] = _Span(self._file.seek(0, os.SEEK_END), len(text))
        self._file.write(text)
        self._file.flush()

    def _answered_line(self, text: bytes, number: int, wanted: set[str]) -> str | None:
        """Returns the digest of the line that a result answers, or None for a failure. Refuses all else."""
        match _parse(text):
            case {"id": str(result_id), "error": error} if parts := _ID.fullmatch(result_id):
                if error is not None:
                    return None
                if parts["line"] not in wanted:
                    fault = "answers a request that the input does not have, or that has changed"
                elif parts["models"] != self._models:
                    fault = "comes from another model, or from other settings"
                else:
                    return parts["line"]
            case _:
                fault = "is not a result of octavo batch"
        raise SettingsError(f"{self._path}: line {number} {fault}; write to another file, or remove this one")

    def _rewrite(self, digests: Iterable[str]) -> None:
        """Replaces the file with one that has these lines' results, in this order."""
        partial = self._path.with_name(f".{self._path.name}.partial")
        partial.unlink(missing_ok=True)
        spans = {}
        try:
            file = self._open_locked(partial)
            shutil.copymode(self._path, partial)
            for digest in digests:
                span = self._spans[digest]
                raw = os.pread(self._file.fileno(), span.length, span.offset)
                text = _stripped(raw) + b"\n"
                spans[digest] = _Span(file.tell(), len(text))
                file.write(text)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        self._file = file
        self._spans = spans

    def _open_locked(self, path: Path) -> BinaryIO:
        """Opens a file until the run's end, even if it is replaced: another run may have just opened it."""
        file = self._files.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"{self._path}: another octavo batch is writing this file") from None
        return file


@contextmanager
def open_results(path: Path, lines: Sequence[Line], models: str) -> Iterator[ResultFile]:
    """Opens or creates the output for these lines. `models` is a hexadecimal digest of what answers them."""
    if path.exists() and not path.is_file():
        raise SettingsError(f"{path}: the output must be a regular file, so that a run can be resumed")
    with ExitStack() as files:
        try:
            results = ResultFile(path.resolve() if path.is_symlink() else path, models, files)
        except OSError as error:
            raise SettingsError(f"{path}: cannot be written: {error.strerror}") from None
        results.recover(lines)
        yield results


def _to_line(result: Json) -> bytes:
    """Encodes a result. It escapes the characters at which `str.splitlines` would cut it, beside controls."""
    text = pydantic_core.to_json(result)
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return text + b"\n"


def _stripped(raw: bytes) -> bytes:
    """Takes off what an editor may add to a line, and the zeros that a power cut may leave."""
    return raw.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")


def _parse(text: bytes) -> Any:
    try:
        return pydantic_core.from_json(text)
    except ValueError:
        return None


def _is_torn(text: bytes) -> bool:
    """Says whether a text is the start of a result, and not the whole of one."""
    return text[: len(_RESULT_START)] == _RESULT_START[: len(text)] and _parse(text) is None
