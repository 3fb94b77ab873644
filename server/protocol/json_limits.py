"""Parses JSON within limits, since parsing holds the GIL and takes thirty times a body's size in memory."""

import codecs
import re
from typing import Any

import pydantic_core

from octavo.server.errors import RequestError

_VALUES_PER_CONTAINER = 10  # what an array or an object counts as
_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"  # the escape of a surrogate pair's first half
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"  # and of its second half
_LONE_SURROGATE = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def parse_body(raw: bytes, max_depth: int, max_values: int) -> Any:
    """Parses a request's body, or raises a RequestError.

    Each limit is first tried on a cheap overestimate, so a usual body never pays for the exact count.
    """
    if _count_values(raw) > max_values and _has_more_outside_strings(raw, max_values):
        limit = (
            f"at most {max_values:,} values, where an array or an object counts as {_VALUES_PER_CONTAINER}"
        )
        message = f"The body may have {limit}. Split it, or raise --max-json-values."
        raise RequestError(message, None, "request_too_large", 413)
    try:
        value = from_json(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if _count_containers(raw) > max_depth and _depth(value) > max_depth:
        raise RequestError(
            f"The body may nest at most {max_depth} deep. The server's --max-json-depth sets that."
        )
    return value


def from_json(raw: bytes) -> Any:
    """Parses JSON, or raises ValueError. Unlike the standard parser, it refuses NaN and bottomless nesting.

    Half a surrogate pair reads as U+FFFD. JavaScript writes one when it cuts a string inside an emoji.
    """
    try:
        return pydantic_core.from_json(raw, allow_inf_nan=False)
    except ValueError:
        if not _LONE_SURROGATE.search(raw):
            raise
    # Once escaped backslashes are spelt another way, every backslash starts an escape.
    repaired = _LONE_SURROGATE.sub(lambda _: rb"\ufffd", raw.replace(rb"\\", rb"\u005c"))
    return pydantic_core.from_json(repaired, allow_inf_nan=False)


def _count_containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _count_values(text: bytes) -> int:
    return text.count(b",") + _VALUES_PER_CONTAINER * _count_containers(text)


def _has_more_outside_strings(raw: bytes, max_values: int) -> bool:
    """Counts the values again, without the commas and brackets that are inside strings."""
    text = raw.replace(b"\\\\", b"").replace(b'\\"', b"")  # now each quote starts or ends a string
    if text.count(b'"') > 4 * max_values:  # a value and its key have at most four
        return True
    return _count_values(b"".join(text.split(b'"')[::2])) > max_values


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return depth
