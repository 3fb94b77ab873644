"""The kinds of grammar that a request can give: a JSON schema, a regex, a list of choices, or Lark."""

import copy
import json
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from octavo.server.decoding.grammar import Rule
from octavo.server.errors import RequestError

# A weak model that is free to write whitespace may never write anything else.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,8}"}
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_HOLD_A_SCHEMA = (
    "items",
    "additionalItems",
    "additionalProperties",
    "prefixItems",
    "anyOf",
    "oneOf",
    "allOf",
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ADD_KEYS = ("additionalProperties", "patternProperties", "minProperties")
_EXACT = 2**53 - 1  # llguidance holds numbers as floats, which round larger integers
_COMBINE = ("$ref", "anyOf", "oneOf")


def json_rule(param: str, schema: dict[str, Any], *, lenient: bool = False) -> Rule:
    """`lenient` passes over keywords that llguidance cannot enforce, which are otherwise an error."""
    schema = copy.deepcopy(schema)
    nodes = list(_schemas(schema))
    for node in nodes:
        _tidy(node)
        _keep_exact(node, param)
    for node in () if any(map(_merges, nodes)) else nodes:
        _close(node)
    return Rule(param, {"json_schema": schema | {"x-guidance": _JSON_OPTIONS | {"lenient": lenient}}})


def regex_rule(param: str, regex: str) -> Rule:
    return lark_rule(param, f"start: /{regex_to_lark(regex, 'dw')}/" if regex else 'start: ""')


def choice_rule(param: str, choices: list[str]) -> Rule:
    return lark_rule(
        param, "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in choices)
    )


def lark_rule(param: str, lark: str) -> Rule:
    return Rule(param, {"lark_grammar": lark})


def _schemas(node: Any) -> Iterator[dict[str, Any]]:
    """A schema and those within it, but nothing that only looks like one, such as a `const`."""
    if isinstance(node, list):
        for item in node:
            yield from _schemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _HOLD_A_SCHEMA:
                yield from _schemas(value)
            elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                yield from _schemas(list(value.values()))


def _tidy(schema: dict[str, Any]) -> None:
    """Drops what constrains nothing, but that llguidance would refuse. An unknown format is only a note."""
    for key, value in list(schema.items()):
        if (
            (value is None and key != "const")
            or (key == "format" and value not in _FORMATS)
            or (key, value) in (("propertyNames", {"type": "string"}), ("uniqueItems", False))
        ):
            del schema[key]


def _keep_exact(schema: dict[str, Any], param: str) -> None:
    """A bound that is too wide moves inward. Any other number that would be rounded is refused."""
    for key, sign in (("maximum", 1), ("exclusiveMaximum", 1), ("minimum", -1), ("exclusiveMinimum", -1)):
        if isinstance(bound := schema.get(key), int | float) and sign * bound > _EXACT:
            schema[key] = sign * _EXACT
    values = [
        schema.get(key)
        for key in ("const", "enum", "maximum", "exclusiveMaximum", "minimum", "exclusiveMinimum")
    ]
    while values:
        value = values.pop()
        values += value if isinstance(value, list) else value.values() if isinstance(value, dict) else ()
        if isinstance(value, int) and abs(value) > _EXACT:
            raise RequestError(
                f"{param} cannot be enforced: it has an integer beyond 2^53. Use a string.", param
            )


def _merges(schema: dict[str, Any]) -> bool:
    """Whether an object must match two lists of properties, so that closing one shuts out the other."""
    parts = schema.get("allOf")
    combined = sum(key in schema for key in (*_COMBINE, "allOf"))
    lists_keys = "properties" in schema or "required" in schema
    return (isinstance(parts, list) and len(parts) > 1) or combined + lists_keys > 1


def _close(schema: dict[str, Any]) -> None:
    """An object that lists its properties gets no others. They would be valid, but nobody wants them."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        needs_others = any(key in schema for key in _ADD_KEYS) or any(
            str(k) not in properties for k in required
        )
        schema |= {} if needs_others else {"additionalProperties": False}
