"""Reads a batch's input file, which has one request in each line, and orders the requests."""

import codecs
import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import pydantic_core

from octavo.server.errors import RequestError, SettingsError
from octavo.server.protocol.json_limits import from_json

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/rerank")
# The fields that decide how a prompt starts, in the order in which they do.
_PREFIX_FIELDS = ("model", "cache_salt", "tools", "instructions", "messages", "prompt", "query", "input")


@dataclass(frozen=True)
class Line:
    """One line's request, or the reason why it is not one."""

    number: int  # in the file, from 1
    digest: str = ""  # of what it asks, however that is spaced or ordered; no two lines have the same
    custom_id: Any = None
    url: str = ""
    body: bytes = b""
    prefix: bytes = b""  # sorts beside those of the requests whose prompts start alike
    error: RequestError | None = None


def read_lines(path: Path) -> list[Line]:
    """Reads every line but the blank ones. Raises SettingsError only if the file as a whole is of no use."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SettingsError(f"{path}: cannot be read: {error.strerror}") from None
    if b"\0" in content[:1024]:  # which UTF-16, a spreadsheet and an archive all have
        raise SettingsError(f"{path}: not text in UTF-8; save it as UTF-8, with one JSON object in each line")
    if re.match(rb"\s*\[\s*\{", content.removeprefix(codecs.BOM_UTF8)):
        raise SettingsError(f"{path}: is a JSON array; write one object in each line, as `jq -c '.[]'` does")
    lines = []
    first_uses: dict[Any, int] = {}
    repeats: Counter[str] = Counter()
    for number, raw in enumerate(content.splitlines(), 1):
        # Files that were joined end to end may each have had a BOM.
        if not (text := raw.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        line = _parse(number, text)
        if line.error is None and (first := first_uses.setdefault(line.custom_id, number)) != number:
            fault = f"Line {first} has the same custom_id. Each line needs its own."
            line = replace(line, error=RequestError(fault, "custom_id", "duplicate_custom_id"))
        repeats[line.digest] += 1
        lines.append(replace(line, digest=_digest(f"{line.digest}.{repeats[line.digest]}".encode())))
    return lines


def in_prefix_order(lines: list[Line]) -> list[Line]:
    """Puts each model's requests together, and among them those that can share the work on a prefix."""
    return sorted(lines, key=lambda line: line.prefix)


def _parse(number: int, text: bytes) -> Line:
    try:
        entry = from_json(text)
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        fault = RequestError(f"The line is not valid JSON in UTF-8: {cause}.", None, "invalid_json_line")
        return Line(number, _digest(text), error=fault)
    line = Line(number, _digest(json.dumps(entry, sort_keys=True).encode()))
    if not isinstance(entry, dict):
        return replace(line, error=RequestError("The line must be a JSON object.", None, "invalid_json_line"))
    line = replace(line, custom_id=entry.get("custom_id"))
    try:
        url, body = _request_of(entry)
    except RequestError as error:
        return replace(line, error=error.with_traceback(None))
    prefix = pydantic_core.to_json([body.get(name) for name in _PREFIX_FIELDS])
    return replace(line, url=url, body=pydantic_core.to_json(body), prefix=prefix)


def _request_of(entry: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Checks what a line has around its body, and returns its route and the body."""
    for name in ("custom_id", "url", "body"):
        if entry.get(name) is None:
            raise RequestError(f"The line has no {name}.", name, "missing_required_parameter")
    if type(entry["custom_id"]) not in (str, int):
        raise RequestError("custom_id must be a string.", "custom_id", "invalid_type")
    if str(entry.get("method") or "POST").upper() != "POST":
        raise RequestError("method must be POST.", "method", "invalid_method")
    url = "/v1" + str(entry["url"]).removeprefix("/v1")  # Azure's files leave the prefix out
    if url not in URLS:
        fault = f"url must be one of {', '.join(URLS)}, not {entry['url']!r:.100}."
        raise RequestError(fault, "url", "invalid_url")
    body = entry["body"]
    if not isinstance(body, dict):
        raise RequestError("body must be a JSON object.", "body", "invalid_type")
    if body.get("stream"):
        raise RequestError("A batch's replies cannot be streamed.", "stream", "streaming_unsupported")
    return url, body


def _digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:24]
