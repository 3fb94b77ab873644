"""Rewrites a schema of any draft as a well-formed one of draft 2020-12, with only its constraints.

Every `$ref` in the result is a number under `$defs`. Draft 7's `dependencies` keeps its name.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from octavo.server.json_schema.references import Place, References
from octavo.server.json_schema.regexes.formats import FORMATS
from octavo.server.json_schema.regexes.parser import Pattern, parse_pattern
from octavo.server.json_schema.shapes import JSON_TYPES, Budget, Flaw, OverBudget

Schema: TypeAlias = dict[str, Any]

_KEYWORDS_OF_TYPES = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "minContains", "maxContains"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("required", "propertyNames", "minProperties", "maxProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
TYPE_OF_KEYWORD = {keyword: kind for kind, keywords in _KEYWORDS_OF_TYPES.items() for keyword in keywords}
_ONE_SCHEMA = {
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "unevaluatedItems", "contains"),
    *("not", "if", "then", "else"),
}
_COUNTS = {end + noun for end in ("min", "max") for noun in ("Length", "Items", "Contains", "Properties")}
_OLD_NAMES = {"divisibleBy": "multipleOf", "$recursiveRef": "$ref", "$dynamicRef": "$ref"}
# What tools that were written by hand, or for other APIs, call the types.
_TYPE_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "none": "null"}
_TYPE_ALIASES |= {"list": "array", "tuple": "array", "dict": "object"}


class Normalized(NamedTuple):
    schema: Schema
    pointers: dict[int, str]  # where each subschema, by its id, stands in the user's schema
    patterns: dict[str, Pattern]  # by source
    malformed: list[Flaw]  # the keywords that were dropped


def normalize(schema: Schema, budget: Budget) -> Normalized:
    return _Normalizer(schema, budget).run()


def definition(root: Schema, reference: str) -> Schema | bool:
    """Follows a `$ref` of a normalized schema."""
    target: Schema | bool = root["$defs"][reference.rpartition("/")[2]]
    return target


class _Normalizer:
    def __init__(self, schema: Schema, budget: Budget) -> None:
        self._references = References(schema)
        self._budget = budget
        self._targets: list[Place] = []
        self._numbers: dict[int, int] = {}  # of the targets, by their nodes' ids
        self._pointers: dict[int, str] = {}
        self._patterns: dict[str, Pattern] = {}
        self._malformed: list[Flaw] = []
        self._rewritten: dict[int, Schema] = {}  # by the id of the user's node, since targets may nest

    def run(self) -> Normalized:
        root: Schema = {"$ref": self._refer_to(self._references.root), "$defs": {}}
        for number, target in enumerate(self._targets):  # which grows meanwhile
            root["$defs"][str(number)] = self._schema(target)
        return Normalized(root, self._pointers, self._patterns, self._malformed)

    def _refer_to(self, target: Place) -> str:
        if id(target.node) not in self._numbers:
            self._numbers[id(target.node)] = len(self._targets)
            self._targets.append(target)
        return f"#/$defs/{self._numbers[id(target.node)]}"

    def _schema(self, place: Place) -> Schema | bool:
        node = place.node
        if not isinstance(node, dict):
            if not isinstance(node, bool | None):
                self._malformed.append(Flaw("the value", place.pointer, "is not a schema"))
            return False if node is False else {}
        if node.get("not") in ({}, True):  # Zod's never
            return False
        if id(node) in self._rewritten:
            return self._rewritten[id(node)]
        schema = self._rewritten[id(node)] = {}
        self._pointers[id(schema)] = place.pointer
        for keyword in sorted(node, key=lambda keyword: keyword != "type"):
            kind = TYPE_OF_KEYWORD.get(keyword)
            types = schema.get("type", JSON_TYPES)
            applies = kind is None or kind in types or (kind == "number" and "integer" in types)
            if applies and (node[keyword] is not None or keyword == "const"):
                try:
                    _add(schema, self._rewrite(place, keyword))
                except ValueError as error:
                    self._malformed.append(Flaw(keyword, place.pointer, str(error)))
        return schema

    def _rewrite(self, place: Place, spelt: str) -> Schema:
        """Gives what one keyword amounts to. Raises ValueError if it is malformed."""
        node = place.node
        value = node[spelt]
        match keyword := _OLD_NAMES.get(spelt, spelt):
            case "type":
                return self._type(place)
            case "$ref" if spelt != keyword and self._references.has_rival_anchors:
                raise ValueError("could mean any of several schemas, which is not supported")
            case "$ref":
                return {keyword: self._reference(_checked(value, str, "a string"), place.base)}
            case "const":
                return _one_of_values([value])
            case "enum":
                return _one_of_values(_checked(value, list, "a list"))
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                return {keyword: self._schemas(place.child(spelt))}
            case "extends" if isinstance(value, dict):
                return {"allOf": [self._schema(place.child(spelt))]}
            case "items" if isinstance(value, list):
                return {"prefixItems": self._schemas(place.child(spelt))}
            case "items" | "additionalItems" if (keyword == "items") != isinstance(node.get("items"), list):
                return {"items": self._schema(place.child(spelt))}
            case "properties":
                return self._properties(place.child(spelt))
            case "patternProperties":
                for source in _checked(value, dict, "an object"):
                    self._pattern(source)
                return {keyword: self._named_schemas(place.child(spelt))}
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return {keyword: self._dependencies(place.child(spelt), keyword)} if value else {}
            case "required" if not isinstance(value, bool):  # the parent reads draft 3's flag
                return {keyword: _names(value)}
            case "pattern":
                return {keyword: self._pattern(_checked(value, str, "a string"))}
            case "format" if isinstance(value, str) and value in FORMATS:  # any other is only a note
                return {keyword: value}
            case "uniqueItems" if value:
                return {keyword: True}
            case "minimum" | "maximum":
                exclusive = f"exclusive{keyword.title()}"
                return {exclusive if node.get(exclusive) is True else keyword: _number(value)}
            case "exclusiveMinimum" | "exclusiveMaximum" if not isinstance(value, bool):
                return {keyword: _number(value)}
            case "multipleOf":
                return {keyword: _number(value, "a number above 0", lambda number: number > 0)}
            case _ if keyword in _COUNTS:
                return {keyword: int(_number(value, "a count", lambda count: count >= 0 and count % 1 == 0))}
            case _ if keyword in _ONE_SCHEMA:
                return {keyword: self._schema(place.child(spelt))}
        return {}

    def _type(self, place: Place) -> Schema:
        stated = place.node["type"]
        names = stated if isinstance(stated, list) else [stated]
        if "any" in names:
            return {}
        types = [_TYPE_ALIASES.get(str(name).lower(), str(name).lower()) for name in names]
        if not types or not all(kind in JSON_TYPES for kind in types):
            raise ValueError(f"must be one or more of {', '.join(JSON_TYPES)}")
        return {"type": types}

    def _reference(self, reference: str, base: str) -> str:
        if (target := self._references.resolve(reference, base)) is None:
            raise ValueError(f"refers to {reference!r:.200}, which is not in the schema and is never fetched")
        return self._refer_to(target)

    def _schemas(self, place: Place) -> list[Schema | bool]:
        return [
            self._schema(place.child(index)) for index in range(len(_checked(place.node, list, "a list")))
        ]

    def _named_schemas(self, place: Place) -> Schema:
        return {name: self._schema(place.child(name)) for name in _checked(place.node, dict, "an object")}

    def _properties(self, place: Place) -> Schema:
        if place.node == []:  # PHP's empty object
            return {"properties": {}}
        listed = self._named_schemas(place)
        flagged = [
            key for key, each in place.node.items() if isinstance(each, dict) and each.get("required") is True
        ]
        return {"properties": listed} | ({"required": flagged} if flagged else {})

    def _dependencies(self, place: Place, keyword: str) -> Schema:
        dependencies: Schema = {}
        for key, value in _checked(place.node, dict, "an object").items():
            if keyword == "dependentRequired" or (
                keyword == "dependencies" and isinstance(value, list | str)
            ):
                dependencies[key] = _names([value] if isinstance(value, str) else value)
            else:
                dependencies[key] = self._schema(place.child(key))
        return dependencies

    def _pattern(self, source: str) -> str:
        if source not in self._patterns:
            try:
                self._patterns[source] = parse_pattern(source, self._budget.spend)
            except OverBudget:
                raise ValueError("is too complex") from None
            except ValueError as error:
                raise ValueError(f"is not a valid regex: {error}") from None
        return source


def _add(schema: Schema, keywords: Schema) -> None:
    for keyword, value in keywords.items():
        if keyword not in schema:
            schema[keyword] = value
        elif keyword in ("required", "allOf"):
            schema[keyword] = schema[keyword] + value
        else:  # two spellings have led to it
            _add(schema, {"allOf": [{keyword: value}]})


def _one_of_values(values: list[Any]) -> Schema:
    """Rewrites an enum so that it lists only scalars, and any array or object has a schema of its own."""
    scalars = {"enum": [value for value in values if not isinstance(value, list | dict)]}
    options = []
    for value in values:
        if isinstance(value, list):
            items = [_one_of_values([item]) for item in value]
            options.append({"type": ["array"], "prefixItems": items, "items": False, "minItems": len(value)})
        elif isinstance(value, dict):
            members = {key: _one_of_values([item]) for key, item in value.items()}
            options.append(
                {
                    "type": ["object"],
                    "properties": members,
                    "required": list(value),
                    "additionalProperties": False,
                }
            )
        elif isinstance(value, float):
            _number(value)
    return {"anyOf": [scalars, *options]} if options else scalars


def _checked(value: Any, kind: type, description: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"must be {description}")
    return value


def _names(value: Any) -> list[str]:
    return [_checked(name, str, "a list of strings") for name in _checked(value, list, "a list of strings")]


def _number(value: Any, description: str = "a number", test: Callable[[float], bool] | None = None) -> float:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if not is_number or (test and not test(value)):
        raise ValueError(f"must be {description}")
    number: float = value
    return number
