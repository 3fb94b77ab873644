"""Parses a body within limits. Parsing holds the GIL, and takes thirty times the body's size in memory."""

import codecs
import re
from typing import Any

import pydantic_core

from octavo.server.errors import RequestError

_CONTAINER = 10  # what an array or an object counts as, in values
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def parse(raw: bytes, deepest: int, most_values: int) -> Any:
    if _values(raw) > most_values and _has_more_outside_strings(raw, most_values):
        counted = f"at most {most_values:,} values, where an array or an object counts as {_CONTAINER}"
        message = f"The body may have {counted}. Split it, or raise --max-json-values."
        raise RequestError(message, None, "request_too_large", 413)
    try:
        value = from_json(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if _containers(raw) > deepest and _depth(value) > deepest:
        raise RequestError(
            f"The body may nest at most {deepest} deep. The server's --max-json-depth sets that."
        )
    return value


def from_json(raw: bytes) -> Any:
    """Raises ValueError, also for NaN and bottomless nesting, which the standard parser lets through.

    Half a surrogate pair reads as U+FFFD. JavaScript writes one when it cuts a string inside an emoji.
    """
    try:
        return pydantic_core.from_json(raw, allow_inf_nan=False)
    except ValueError:
        if not _LONE_SURROGATE.search(raw):
            raise
    # With escaped backslashes respelt, every backslash starts an escape.
    mended = _LONE_SURROGATE.sub(lambda _: rb"\ufffd", raw.replace(rb"\\", rb"\u005c"))
    return pydantic_core.from_json(mended, allow_inf_nan=False)


def _containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _values(text: bytes) -> int:
    return text.count(b",") + _CONTAINER * _containers(text)


def _has_more_outside_strings(raw: bytes, most: int) -> bool:
    text = raw.replace(b"\\\\", b"").replace(b'\\"', b"")  # now each quote starts or ends a string
    return text.count(b'"') > 4 * most or _values(b"".join(text.split(b'"')[::2])) > most


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return depth
