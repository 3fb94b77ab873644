"""Reads a user's schema: what a grammar should allow, and what it cannot enforce."""

import json
from itertools import islice
from typing import NamedTuple

from octavo.server.json_schema.merge import Merger
from octavo.server.json_schema.normalize import Schema, definition, normalize
from octavo.server.json_schema.overlap import overlapping
from octavo.server.json_schema.prune import make_possible, prune
from octavo.server.json_schema.regexes.formats import is_format
from octavo.server.json_schema.shapes import (
    Budget,
    Flaw,
    Literals,
    Number,
    Object,
    Shape,
    Text,
    Value,
    any_value,
    reachable,
)

# The budget of each stage of the work.
_LEAST_STEPS = 10_000
_STEPS_PER_CHARACTER = 3
_MOST_STEPS = 220_000
_LONGEST_CHEAP_LITERAL = 256  # characters. llguidance works through all the forced text at its first token.
_MOST_CHEAP_SHAPES = 200  # llguidance recurses through them, and the server's threads have ordinary stacks


class Reading(NamedTuple):
    value: Value  # has no shapes if nothing can match the schema
    malformed: list[Flaw]
    unenforced: list[Flaw]
    # The normalized schema, if a reply that follows the grammar may still fail to match it.
    to_validate: Schema | None

    @property
    def has_cheap_tokens(self) -> bool:
        """Says whether no token of a reply can take long, whatever comes before it.

        That holds for a small schema with no regex of its own, no multiple and no long literal.
        """
        values = list(islice(reachable(self.value), _MOST_CHEAP_SHAPES + 1))
        shapes = [shape for value in values for shape in value.shapes]
        return max(len(values), len(shapes)) <= _MOST_CHEAP_SHAPES and all(map(_is_cheap, shapes))


def read_schema(schema: Schema) -> Reading:
    return _read(schema, is_arguments=False, forgiving=False)


def read_arguments(schema: Schema | None, *, strict: bool) -> Reading:
    """Reads the schema of a tool's arguments, which are an object. One that lists no parameters takes none.

    Unless it is strict, what cannot be satisfied is passed over, so some arguments always match.
    """
    return _read(schema or {"properties": {}}, is_arguments=True, forgiving=not strict)


def _read(schema: Schema, *, is_arguments: bool, forgiving: bool) -> Reading:
    steps = min(_LEAST_STEPS + _STEPS_PER_CHARACTER * len(json.dumps(schema)), _MOST_STEPS)
    normalized = normalize(schema, Budget(steps))
    top = definition(normalized.schema, normalized.schema["$ref"])
    if is_arguments and isinstance(top, dict):
        if forgiving and "object" not in top.get("type", ["object"]):
            return _read(schema | {"type": "object"}, is_arguments=True, forgiving=True)
        if (
            top.get("properties") == {}
            and top.keys() <= {"type", "properties", "required"}
            and not top.get("required")
        ):
            top["additionalProperties"] = False
    merger = Merger(normalized, steps, forgiving=forgiving)
    value = Value(merger.merge([top]).shapes)  # its own, since only the top of a recursion must be an object
    unenforced = list(merger.unenforced)
    if is_arguments:
        value.shapes = [shape for shape in value.shapes if isinstance(shape, Object)]
    if forgiving:
        value.shapes = value.shapes or [each for each in any_value().shapes if isinstance(each, Object)]
        make_possible(value)
    else:
        budget = Budget(steps)
        for union in (each for rivals in merger.rivals for each in overlapping(rivals, budget)):
            reason = "has branches that may overlap, which cannot be enforced"
            unenforced.append(Flaw("oneOf", normalized.pointers[union], reason))
    prune(value)
    needs_validation = bool(unenforced) or _counts_other_keys(value)
    return Reading(value, normalized.malformed, unenforced, normalized.schema if needs_validation else None)


def _is_cheap(shape: Shape) -> bool:
    match shape:
        case Literals(values):
            return all(len(str(value)) <= _LONGEST_CHEAP_LITERAL for value in values)
        case Text():
            return not shape.unwanted and all(map(is_format, shape.wanted))
        case Number():
            return shape.step is None
        case Object():
            keys: list[Shape] = [Literals(list(shape.keys)), *(others.key for others in shape.others)]
            return len(shape.keys) <= _MOST_CHEAP_SHAPES and all(map(_is_cheap, keys))
    return len(shape.first) <= _MOST_CHEAP_SHAPES


def _counts_other_keys(root: Value) -> bool:
    """Says whether an object could reach its `minProperties` by repeating a key that it does not list."""
    objects = (shape for value in reachable(root) for shape in value.shapes if isinstance(shape, Object))
    return any(each.others and each.least > len(each.required) + 1 for each in objects)
