"""The kinds of grammar that a request can give: a JSON schema, a regex, a list of choices, or Lark."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from octavo.server.decoding.grammar.messages import Rule
from octavo.server.errors import RequestError

_JSON_OPTIONS = {
    # A weak model that is free to write whitespace may never write anything else.
    "whitespace_pattern": r"[ \t\r\n]{1,8}",
    # Otherwise a model that starts to write \u00e9 is forced to end it as some control character.
    "json_allow_general_unicode_escapes": True,
}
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
_COSTLY_KEYWORDS = ("pattern", "patternProperties", "multipleOf", "$id", "id")
_LONGEST_CHEAP_LITERAL = 256  # characters. llguidance works through all the forced text at its first token.
_MOST_CHEAP_NODES = 200  # llguidance recurses through them, and the server's threads have ordinary stacks
_EXACT = 2**53 - 1  # llguidance holds numbers as floats, which round larger integers
_COMBINE = ("$ref", "anyOf", "oneOf")


def json_rule(param: str, schema: dict[str, Any], *, lenient: bool = False) -> Rule:
    """Makes a rule of a JSON schema. `lenient` passes over the keywords that llguidance cannot enforce."""
    characters = len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
    schema = copy.deepcopy(schema)
    nodes = list(_schemas(schema))
    for node in nodes:
        _tidy(node)
        _keep_exact(node, param)
    if not any(map(_merges, nodes)):
        for node in nodes:
            _close(node)
    options = _JSON_OPTIONS | {"lenient": lenient}
    definition = {"json_schema": schema | {"x-guidance": options}}
    return Rule(param, definition, characters, _has_cheap_tokens(schema, nodes), is_json=True)


def arguments_rule(param: str, schema: dict[str, Any] | None, *, lenient: bool) -> Rule:
    """Makes a rule for a tool's arguments, which are an object. One that lists no parameters takes none."""
    schema = schema or {"properties": {}}
    if schema.get("type") not in (None, "object"):
        raise RequestError(f'{param} must be a schema of type "object".', param)
    rule = json_rule(param, schema | {"type": "object"}, lenient=lenient)
    root = rule.definition["json_schema"]
    if root.get("properties") == {} and not _merges(root) and not _needs_other_keys(root):
        root["additionalProperties"] = False
    return rule


def regex_rule(param: str, regex: str) -> Rule:
    lark = f"start: /{regex_to_lark(regex, 'dw')}/" if regex else 'start: ""'
    return Rule(param, {"lark_grammar": lark}, len(regex))


def choice_rule(param: str, choices: list[str]) -> Rule:
    quoted = [json.dumps(choice, ensure_ascii=False) for choice in choices]
    return Rule(
        param, {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(quoted)}, sum(map(len, quoted))
    )


def lark_rule(param: str, lark: str) -> Rule:
    return Rule(param, {"lark_grammar": lark}, len(lark))


def _schemas(node: Any) -> Iterator[dict[str, Any]]:
    """Yields a schema and those within it, but nothing that only looks like one, such as a `const`."""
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


def _has_cheap_tokens(schema: dict[str, Any], nodes: list[dict[str, Any]]) -> bool:
    """Says whether no token of a reply can take long, whatever comes before it.

    That holds for a schema with few nodes, no regex of its own and no long literal, if its references lead
    only to those `nodes`.
    """
    keys = {key for node in nodes for key in node}
    targets = {"#"} | {
        f"#/{section}/{name}"
        for section in ("$defs", "definitions")
        if isinstance(schema.get(section), dict)
        for name in schema[section]
        if not re.search("[/~%]", str(name))
    }
    literals = (literal for node in nodes for literal in _literals(node))
    return (
        len(nodes) <= _MOST_CHEAP_NODES
        and keys.isdisjoint(_COSTLY_KEYWORDS)
        and all(str(node["$ref"]) in targets for node in nodes if "$ref" in node)
        and all(len(json.dumps(literal)) <= _LONGEST_CHEAP_LITERAL for literal in literals)
    )


def _literals(schema: dict[str, Any]) -> Iterator[Any]:
    """Yields the values and the keys that a schema can force into a reply."""
    yield schema.get("const")
    for keyword in ("enum", "required", "properties"):
        if isinstance(schema.get(keyword), list | dict):
            yield from schema[keyword]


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
    """Moves a bound that is too wide for a float inward, and refuses any other number that would round."""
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
    """Says whether an object must match two lists of properties, so that closing one shuts out the other."""
    parts = schema.get("allOf")
    combined = sum(key in schema for key in (*_COMBINE, "allOf"))
    lists_keys = "properties" in schema or "required" in schema
    return (isinstance(parts, list) and len(parts) > 1) or combined + lists_keys > 1


def _close(schema: dict[str, Any]) -> None:
    """Forbids the properties that an object does not list. They would be valid, but nobody wants them."""
    properties = schema.get("properties")
    if isinstance(properties, dict) and properties and not _needs_other_keys(schema):
        schema["additionalProperties"] = False


def _needs_other_keys(schema: dict[str, Any]) -> bool:
    required = schema.get("required", [])
    if not isinstance(required, list) or any(key in schema for key in _ADD_KEYS):
        return True
    return any(str(key) not in schema["properties"] for key in required)
