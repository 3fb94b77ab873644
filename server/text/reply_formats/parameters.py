"""Reads the JSON schema of a tool's parameters, as far as the grammar and the parser of its calls need to."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from octavo.server.errors import RequestError

Schema: TypeAlias = dict[str, Any]
ArgumentTypes: TypeAlias = Mapping[str, frozenset[str]]  # the JSON types of each argument that is listed

JSON_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
ANY_VALUE: Schema = {}
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_OWN_KEYWORDS = {
    *("type", "enum", "const", "properties", "required", "items", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class Branch(NamedTuple):
    """One type that a value may have, and the schema that it then follows."""

    type: str
    schema: Schema


class Parameters:
    """One tool's schema. It takes whatever is malformed for a schema that allows anything."""

    def __init__(self, param: str, root: Schema) -> None:
        self.param = param
        self.root = root
        self.is_exact = True  # no constraint has been lost so far
        self._steps_left = 1000 + len(str(root))  # references could make the work far larger than the schema

    def argument_types(self) -> ArgumentTypes:
        types: dict[str, frozenset[str]] = {}
        for schema in self.objects():
            for key, value in properties(schema).items():
                types[key] = types.get(key, frozenset()) | {branch.type for branch in self.branches(value)}
        return types

    def objects(self) -> list[Schema]:
        """Lists the objects that the arguments may be."""
        return [schema for kind, schema in self.branches(self.root) if kind == "object"] or [ANY_VALUE]

    def branches(self, schema: Any) -> list[Branch]:
        """Flattens a schema's references, unions and lists of types."""
        branches = []
        seen = set()
        pending = [schema]
        while pending:
            node = pending.pop()
            if node is False or id(node) in seen:
                continue
            seen.add(id(node))
            self._count_step()
            if options := self.options(node):
                pending += reversed(options)
            else:
                merged = self._merged(node)
                branches += [Branch(kind, merged) for kind in _types(merged)]
        return branches

    def options(self, node: Any) -> list[Any]:
        """Lists the schemas that a mere union or reference stands for. For any other, the list is empty."""
        if not isinstance(node, dict) or any(key in node for key in _OWN_KEYWORDS):
            return []
        match [(key, node[key]) for key in COMBINERS if key in node]:
            case [("$ref", reference)]:
                return [self._resolve(reference)]
            case [("anyOf" | "oneOf", list(options))]:
                return options
            case [("allOf", [only])]:
                return [only]
        return []

    def _merged(self, node: Any) -> Schema:
        """Folds in what a schema must match as well. Of two constraints of one kind, only one is kept."""
        if not isinstance(node, dict):
            return ANY_VALUE
        if not any(key in node for key in COMBINERS):
            return node
        self.is_exact = False
        merged: Schema = {}
        listed: Schema = {}
        required: list[str] = []
        seen = set()
        pending = [node]
        while pending:
            part = pending.pop()
            if not isinstance(part, dict) or id(part) in seen:
                continue
            seen.add(id(part))
            self._count_step()
            pending += part["allOf"] if isinstance(part.get("allOf"), list) else []
            pending += [self._resolve(part["$ref"])] if "$ref" in part else []
            merged = {key: value for key, value in part.items() if key not in COMBINERS} | merged
            listed = properties(part) | listed
            required += required_keys(part)
        return merged | ({"properties": listed, "required": required} if listed else {})

    def _resolve(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return ANY_VALUE
        node: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            key = step.replace("~1", "/").replace("~0", "~")
            if not isinstance(node, dict) or key not in node:
                self.is_exact = False
                return ANY_VALUE
            node = node[key]
        return node

    def _count_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise RequestError(f"{self.param} is too complex.", self.param, hint="Simplify it.")


def properties(schema: Schema) -> Schema:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def required_keys(schema: Schema) -> list[str]:
    required = schema.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def literals(schema: Schema) -> list[Any] | None:
    """Lists the only values that a schema allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) and schema["enum"] else None


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def _types(schema: Schema) -> list[str]:
    stated = schema.get("type")
    types = [kind for kind in JSON_TYPES if kind in (stated if isinstance(stated, list) else [stated])]
    if (values := literals(schema)) is not None:
        listed = list(dict.fromkeys(map(type_of, values)))
        allowed = [*types, "integer"] if "number" in types else types
        return [kind for kind in listed if kind in allowed] or listed
    return types or (["object"] if "properties" in schema else list(JSON_TYPES))
