"""The types of a tool's arguments, which the parser needs if a syntax does not show them."""

from collections.abc import Mapping
from typing import TypeAlias

from octavo.server.json_schema.shapes import Array, Literals, Number, Object, Shape, Text, Value, type_of

ArgumentTypes: TypeAlias = Mapping[str, frozenset[str]]  # the JSON types of each argument that is listed

OTHER_KEYS = "\0"  # among them, it stands for the arguments that are not listed


def argument_types(arguments: Value) -> ArgumentTypes:
    types: dict[str, frozenset[str]] = {}
    for shape in arguments.shapes:
        assert isinstance(shape, Object)
        for key, value in [*shape.members.items(), *((OTHER_KEYS, others.value) for others in shape.others)]:
            types[key] = types.get(key, frozenset()).union(*map(_types, value.shapes))
    return types


def _types(shape: Shape) -> list[str]:
    match shape:
        case Literals(values):
            kinds = [type_of(value) for value in values]
            return [*kinds, "integer"] if "number" in kinds else kinds
        case Number():
            return ["integer" if shape.is_integer else "number"]
    return ["string" if isinstance(shape, Text) else "array" if isinstance(shape, Array) else "object"]
