"""Opens a model's files, and says what is wrong with one that cannot be read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.weights.checkpoint import Config

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise ModelError(path, "unsupported: not a regular file")
        with path.open("rb") as file:
            if file.peek().startswith(_LFS_POINTER):
                raise ModelError(path, "missing: this is only a Git LFS pointer; run `git lfs pull`")
            yield file
    except (FileNotFoundError, NotADirectoryError):
        raise ModelError(path, "missing: no such file") from None
    except OSError as error:
        raise ModelError(path, f"unreadable: {error.strerror}") from None


def read_text(path: Path) -> str:
    """Reads UTF-8, with or without a BOM. Lines end as in a file that Python opened as text."""
    with opened(path) as file:
        return _decode(path, file.read()).replace("\r\n", "\n")


def read_json(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        return parse_json(path, file.read())


def optional_json(path: Path) -> Config:
    """Reads a file of settings. One that does not exist has none."""
    return Config(path, read_json(path) if path.exists() else {})


def parse_json(source: Path, raw: bytes) -> dict[str, Any]:
    text = _decode(source, raw).rstrip()
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        # A cut can fall inside a string, a number or a word, but it leaves no closing brace after the fault.
        if error.msg.startswith("Unterminated") or (text[:1] in "{" and "}" not in text[error.pos :]):
            raise ModelError(source, "truncated: the JSON ends early") from None
        raise ModelError(source, f"damaged: not valid JSON: {error}") from None
    except (ValueError, RecursionError):
        raise ModelError(source, "damaged: the JSON is nested too deeply or has a huge number") from None
    if not isinstance(value, dict):
        raise ModelError(source, "damaged: expected a JSON object")
    return value


def _decode(source: Path, raw: bytes) -> str:
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        cause = "truncated within a character" if "end of data" in error.reason else "damaged: not UTF-8 text"
        raise ModelError(source, cause) from None
