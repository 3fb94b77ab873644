"""Validates a reply against a normalized schema.

A user's regex can backtrack without end, so only a grammar worker, which has limits, may run this.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend
from referencing import Registry

from octavo.server.json_schema.normalize import Schema
from octavo.server.json_schema.regexes.formats import format_pattern
from octavo.server.json_schema.regexes.parser import parse_pattern
from octavo.server.json_schema.shapes import exact


def find_mismatch(schema: Schema, reply: str) -> str | None:
    """Says how a reply fails to match the schema, if it does."""
    validator = _Validator(_with_python_keys(schema), registry=Registry())  # an empty one fetches nothing
    try:
        error = best_match(validator.iter_errors(json.loads(reply)))
    except RecursionError:
        return "it nests too deeply to be validated, or the schema refers to itself in a circle"
    except (ValueError, ArithmeticError, regex.error, re.error):
        return "it has a number, or the schema has a pattern, that cannot be validated"
    if error is None:
        return None
    while error.parent is not None and error.parent.validator == "oneOf":
        error = error.parent
    return f"the value at {error.json_path!r:.300} fails {error.validator or 'a false schema'}"


def _with_python_keys(node: Any, holds_names: bool = False) -> Any:
    """Translates the keys of `patternProperties`, which jsonschema gives to `re` in several places."""
    if isinstance(node, list):
        return [_with_python_keys(item) for item in node]
    if not isinstance(node, dict):
        return node
    names = ("properties", "patternProperties", "dependencies", "dependentSchemas")
    copy = {key: _with_python_keys(value, key in names and not holds_names) for key, value in node.items()}
    if not holds_names and "patternProperties" in copy:
        # The comment keeps two spellings of one pattern apart.
        sources = enumerate(copy["patternProperties"].items())
        copy["patternProperties"] = {
            f"{parse_pattern(key).python}(?#{n})": each for n, (key, each) in sources
        }
    return copy


def _pattern(_: Any, source: str, instance: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not regex.search(_translated(source), instance):
        yield ValidationError("")


@lru_cache(256)
def _translated(source: str) -> str:
    return parse_pattern(source).python


def _format(_: Any, name: str, instance: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not regex.search(format_pattern(name).python, instance):
        yield ValidationError("")


def _multiple_of(_: Any, step: float, instance: Any, __: Any) -> Iterator[ValidationError]:
    """Divides exactly. In floats, 0.07 is no multiple of 0.01."""
    if type(instance) in (int, float) and exact(instance) % exact(step):
        yield ValidationError("")


_Validator = extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "dependencies": Draft7Validator.VALIDATORS["dependencies"],
    },
)
