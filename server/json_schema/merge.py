"""Works out the shapes of a normalized schema.

A value must often match several subschemas at once, its parts. Each choice among the branches of their unions
is an alternative, whose parts are merged keyword by keyword. The values within an array or an object have
parts in turn, and equal sets of parts give the same `Value`, so recursion ends.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from octavo.server.json_schema.normalize import TYPE_OF_KEYWORD, Normalized, Schema, definition
from octavo.server.json_schema.regexes import tree
from octavo.server.json_schema.regexes.automaton import has_match, matches
from octavo.server.json_schema.regexes.formats import format_pattern
from octavo.server.json_schema.regexes.parser import LARGEST_COUNT, parse_pattern
from octavo.server.json_schema.shapes import (
    JSON_TYPES,
    Array,
    Bound,
    Budget,
    Flaw,
    Literals,
    Number,
    Object,
    OtherMembers,
    OverBudget,
    Shape,
    Text,
    Value,
    allows_scalar,
    any_value,
    exact,
    identity,
)

_MOST_ALTERNATIVES = 256  # of one value, beyond those of its largest union
_MOST_COUNTING_RULES = 5000
_MOST_KINDS_OF_KEY = 64
_EXACT = 2**53 - 1  # llguidance holds numbers as floats, which round larger integers
_FINEST_STEP = Fraction(1, 10**8)  # it also refuses a multiple or a bound that has many more digits
_FINEST_BOUND = Fraction(1, 10**30)
_MOVE_TO_END = -1  # in place of a pending part's depth
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf", "$defs")
_CONDITIONS = ("not", "if", "dependencies", "dependentRequired", "dependentSchemas")
_UNENFORCED = (*_CONDITIONS, "uniqueItems", "contains", "unevaluatedItems", "unevaluatedProperties")
# Validators disagree on whether `.` and `$` match a line break, so no key escapes a pattern by having one.
_SEVERAL_LINES = parse_pattern(r"[\n\r\u2028\u2029]").regex
_STRING = {"type": ["string"]}
_ASK_FOR_OTHERS = (
    "additionalProperties",
    "patternProperties",
    "propertyNames",
    "minProperties",
    *_CONDITIONS,
)
# What to leave out of a schema that contradicts itself, in the order of trying.
_SUSPECTS = (
    ("enum",),
    ("format",),
    ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "multipleOf"),
    ("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)

Part: TypeAlias = Schema | bool


class Alternative(NamedTuple):
    shapes: list[Shape]
    branches: dict[int, int]  # which branch of each oneOf it takes, by the id of the schema that has it


class _Choice(NamedTuple):
    """An alternative whose unions may not all be decided yet."""

    parts: dict[int, Schema]  # by id
    pending: list[tuple[Part, int]]  # each with the number of parts that lead to it
    path: list[int]  # the ids of the last part, and of those that led to it
    branches: dict[int, int]


class Merger:
    """With `forgiving`, a subschema that contradicts itself loses keywords until it does not."""

    def __init__(self, normalized: Normalized, steps: int, *, forgiving: bool) -> None:
        self.unenforced: dict[Flaw, None] = {}
        self.rivals: list[list[Alternative]] = []  # those of each value that has a oneOf
        self._normalized = normalized
        self._budget = Budget(steps)
        # For texts that match several regexes. Once it has run out, such a text is taken to exist.
        self._search_budget = Budget(steps)
        self._forgiving = forgiving
        self._any = any_value()
        self._nothing = Value()
        self._values: dict[tuple[int, ...], Value] = {}  # by the ids of their parts
        self._parts: dict[Value, list[Part]] = {}  # which also keeps those ids in use
        self._pending: list[Value] = []
        self._names: dict[tuple[int, ...], list[Shape]] = {}
        self._searches: dict[tuple[object, ...], bool] = {}

    def merge(self, parts: list[Part]) -> Value:
        root = self._value(parts)
        for value in self._pending:  # which grows meanwhile
            try:
                value.shapes = self._shapes(self._parts[value])
            except OverBudget:
                self._pass_over("the schema", self._parts[value][0], "is too complex to be enforced")
                value.shapes = list(self._any.shapes)
        return root

    def _value(self, parts: Iterable[Part]) -> Value:
        """Gives the value that matches all the parts. Its shapes are filled in later."""
        distinct: dict[int, Part] = {}
        for part in parts:
            if isinstance(part, dict) and part.keys() == {"$ref"}:
                part = definition(self._normalized.schema, part["$ref"])
            if part is False:
                return self._nothing
            if part:
                distinct[id(part)] = part
        if not distinct:
            return self._any
        if (key := tuple(sorted(distinct))) not in self._values:
            value = self._values[key] = Value()
            self._parts[value] = list(distinct.values())
            self._pending.append(value)
        return self._values[key]

    def _shapes(self, parts: list[Part]) -> list[Shape]:
        alternatives = []
        for choice in self._choices(parts):
            constraining = [part for part in choice.parts.values() if part.keys() - _COMBINERS]
            alternatives.append(Alternative(self._forgiven(constraining), choice.branches))
        if any(alternative.branches for alternative in alternatives):
            self.rivals.append(alternatives)
        return [shape for alternative in alternatives for shape in alternative.shapes]

    def _choices(self, parts: list[Part]) -> Iterator[_Choice]:
        """Yields each way to decide the unions, with all the parts that it leads to."""
        choices = [_Choice({}, [(part, 0) for part in reversed(parts)], [], {})]
        count = 0
        largest = 0
        while choices:
            choice = choices.pop()
            self._budget.spend(1)
            if not choice.pending:
                yield choice
                continue
            part, depth = choice.pending.pop()
            if depth == _MOVE_TO_END:
                choice.parts[id(part)] = choice.parts.pop(id(part))
                choices.append(choice)
                continue
            del choice.path[depth:]
            # A schema that refers to itself, with no array or object between, never gets to a value.
            if not isinstance(part, dict) or (id(part) in choice.parts and id(part) in choice.path):
                continue
            if id(part) in choice.parts:
                choices.append(choice)
                continue
            choice.parts[id(part)] = part
            choice.path.append(id(part))
            if next((key for key in part if key in _COMBINERS or key == "properties"), None) in _COMBINERS:
                choice.pending.append((part, _MOVE_TO_END))  # so that keys come as the schema has them
            choice.pending.extend((each, depth + 1) for each in reversed(part.get("allOf", ())))
            if "$ref" in part:
                choice.pending.append((definition(self._normalized.schema, part["$ref"]), depth + 1))
            forks = [choice]
            for keyword in ("anyOf", "oneOf"):
                if keyword not in part:
                    continue
                largest = max(largest, len(part[keyword]))
                added = len(forks) * (len(part[keyword]) - 1)
                if count + added > _MOST_ALTERNATIVES + largest:
                    self._pass_over(keyword, part, "has too many combinations to be enforced")
                    continue
                count += added
                self._budget.spend(added * (1 + (len(choice.parts) + len(choice.pending)) // 16))
                forks = [each for fork in forks for each in _forks(fork, part, keyword)]
            choices += reversed(forks)

    def _forgiven(self, parts: list[Schema]) -> list[Shape]:
        shapes = self._merged(parts)
        if shapes or not self._forgiving or len(parts) != 1:
            return shapes
        for suspects in (*_SUSPECTS, sum(_SUSPECTS, ())):
            if shapes := self._merged(
                [{key: value for key, value in parts[0].items() if key not in suspects}]
            ):
                break
        return shapes

    def _merged(self, parts: list[Schema]) -> list[Shape]:
        self._budget.spend(4 * len(parts))
        types = set(JSON_TYPES)
        for stated in _each(parts, "type"):
            types &= {*stated, "integer"} if "number" in stated else set(stated)
        if self._forgiving and not _each(parts, "type") and _each(parts, "properties"):
            types = {"object"}
        enums = _each(parts, "enum")
        if enums:
            types -= {"array", "object"}
        if not parts:
            return list(self._any.shapes)

        words = [*([True, False] if "boolean" in types else []), *([None] if "null" in types else [])]
        candidates = [
            self._text(parts) if "string" in types else None,
            self._number(parts, "number" not in types) if "integer" in types else None,
            Literals(list(words)) if words else None,
            self._array(parts) if "array" in types else None,
            self._object(parts) if "object" in types else None,
        ]
        shapes = [shape for shape in candidates if shape]
        if enums:
            shapes = self._listed(enums, shapes)
        for part in parts if shapes else ():
            for keyword in _UNENFORCED:
                if keyword in part and _constrains(part, keyword, types):
                    self._pass_over(keyword, part)
        return shapes

    def _listed(self, enums: list[list[Any]], shapes: list[Shape]) -> list[Shape]:
        """Keeps the values that are in all the enums, and have one of the shapes."""
        self._budget.spend(sum(len(enum) + len(str(enum)) // 16 for enum in enums))
        values = {identity(value): value for value in enums[0]}
        common = set(values).intersection(*(map(identity, enum) for enum in enums[1:]))
        kept = [value for key, value in values.items() if key in common and self._allows(shapes, value)]
        return [Literals(kept)] if kept else []

    def _allows(self, shapes: list[Shape], scalar: Any) -> bool:
        return any(allows_scalar(shape, scalar, self._budget.spend) for shape in shapes)

    def _text(self, parts: list[Schema]) -> Text | None:
        regexes = [self._regex(part["pattern"], part, "pattern") for part in parts if "pattern" in part]
        regexes += [format_pattern(name).regex for name in _each(parts, "format")]
        return self._possible(Text(tuple(dict.fromkeys(regexes)), (), *self._counts(parts, "Length")))

    def _regex(self, source: str, part: Schema, keyword: str) -> tree.Regex:
        pattern = self._normalized.patterns[source]
        if pattern.left_out:
            self._pass_over(keyword, part, f"has {pattern.left_out[0]}, which cannot be enforced")
        return pattern.regex

    def _possible(self, text: Text) -> Text | None:
        """Returns the text without any length that its regexes imply, or None if nothing can match it."""
        if tree.NOTHING in text.wanted:
            return None
        most = math.inf if text.most is None else text.most
        implied = [(0, math.inf), *map(tree.lengths, text.wanted)]
        shortest = max(least for least, _ in implied)
        longest = min(most for _, most in implied)
        if max(text.least, shortest) > min(most, longest):
            return None
        text = replace(text, least=text.least if text.least > shortest else 0)
        text = replace(text, most=text.most if most < longest else None)
        text = replace(text, unwanted=tuple(dict.fromkeys(text.unwanted)))
        if len(text.wanted) < 2 and not text.unwanted:
            return text
        if (key := (text.wanted, text.unwanted)) not in self._searches:
            self._searches[key] = True
            with suppress(OverBudget):
                self._searches[key] = has_match(text.wanted, text.unwanted, self._search_budget.spend)
        return text if self._searches[key] else None

    def _counts(self, parts: list[Schema], noun: str) -> tuple[int, int | None]:
        for part in parts:
            if part.get(f"min{noun}", 0) > LARGEST_COUNT:
                self._pass_over(f"min{noun}", part, "is too large to be enforced")
        least = max((count for count in _each(parts, f"min{noun}") if count <= LARGEST_COUNT), default=0)
        return least, min(
            (count for count in _each(parts, f"max{noun}") if count <= LARGEST_COUNT), default=None
        )

    def _number(self, parts: list[Schema], is_integer: bool) -> Number | None:
        step = None
        for part in parts:
            if "multipleOf" in part:
                factor = exact(part["multipleOf"])
                combined = _least_common_multiple(step or Fraction(1) if is_integer else step, factor)
                if _each(parts, "enum") or (not combined % _FINEST_STEP and combined.numerator < 10**8):
                    step = combined
                else:
                    self._pass_over("multipleOf", part, "has too many digits to be enforced")
        if is_integer and step == 1:
            step = None
        number = Number(is_integer, self._bound(parts, "Minimum", 1), self._bound(parts, "Maximum", -1), step)
        return number if number.is_possible else None

    def _bound(self, parts: list[Schema], name: str, inward: int) -> Bound | None:
        """Finds the tightest bound on one side. One that a float cannot hold is moved inward if it can be."""
        bounds = []
        for part in parts:
            for keyword in {name.lower(), f"exclusive{name}"} & part.keys():
                bound = Bound(exact(part[keyword]), keyword != name.lower())
                if _each(parts, "enum"):  # whose values are compared here, and exactly
                    bounds.append(bound)
                elif inward * bound.limit > _EXACT:
                    self._pass_over(keyword, part, "is beyond 2^53, and cannot be enforced")
                elif inward * bound.limit < -_EXACT:
                    bounds.append(Bound(Fraction(-inward * _EXACT), False))
                elif 0 < abs(bound.limit) < _FINEST_BOUND:
                    bounds.append(
                        Bound(inward * _FINEST_BOUND if inward * bound.limit > 0 else Fraction(0), False)
                    )
                else:
                    bounds.append(bound)
        return max(bounds, key=lambda bound: (inward * bound.limit, bound.is_exclusive), default=None)

    def _array(self, parts: list[Schema]) -> Array | None:
        least, most = self._counts(parts, "Items")
        if most is not None and least > most:
            return None
        length = max(map(len, _each(parts, "prefixItems")), default=0)
        self._budget.spend(length * len(parts))
        items = [self._value(_item(part, index) for part in parts) for index in range(length + 1)]
        return Array(items[:-1], items[-1], least, most)

    def _object(self, parts: list[Schema]) -> Object | None:
        required = dict.fromkeys(key for keys in _each(parts, "required") for key in keys)
        listed = dict.fromkeys(key for properties in _each(parts, "properties") for key in properties)
        least, most = self._counts(parts, "Properties")
        if most is not None and max(least, len(required)) > most:
            return None
        names = self._names_of_keys(_each(parts, "propertyNames"))
        named = [key for shape in names if isinstance(shape, Literals) for key in shape.values]
        members = {}
        for key in dict.fromkeys([*listed, *map(str, named), *required]):
            self._budget.spend(2 * len(parts) + len(key) // 16)
            schemas = [schema for part in parts for schema in self._member(part, key)]
            if not self._allows(names, key):
                schemas.append(False)
            if self._forgiving and key in required and len(parts) == 1:
                schemas = [schema for schema in schemas if schema is not False]
            members[key] = self._value(schemas)
        # To count the keys that come in order, a grammar has a rule for each key and each count.
        highest = min(len(members) - len(required), least if most is None else most)
        if highest > 1 and highest * len(members) > _MOST_COUNTING_RULES:
            for keyword in ("minProperties", "maxProperties"):
                for part in (part for part in parts if keyword in part):
                    self._pass_over(keyword, part, "cannot be enforced among so many properties")
            least = 0
            most = None
        elif members:
            self._budget.spend(min((most or least) * len(members), _MOST_COUNTING_RULES))
        others = self._others(parts, [shape for shape in names if isinstance(shape, Text)], list(members))
        # Keys that one list of properties leaves out would be valid, but nobody wants them.
        wants_others = (
            sum(map(bool, _each(parts, "properties"))) != 1
            or len(members) > len(listed)
            or any(keyword in part for part in parts for keyword in _ASK_FOR_OTHERS)
        )
        return Object(members, set(required), others, least, most, bool(listed), wants_others)

    def _names_of_keys(self, schemas: list[Part]) -> list[Shape]:
        if not schemas:
            return [Text()]
        if (key := tuple(map(id, schemas))) not in self._names:
            self._names[key] = self._shapes([_STRING, *schemas])
        return self._names[key]

    def _member(self, part: Schema, key: str) -> list[Part]:
        """Lists the schemas that one part has for a key."""
        schemas = [
            schema
            for source, schema in part.get("patternProperties", {}).items()
            if matches(self._regex(source, part, "patternProperties"), key, self._budget.spend)
        ]
        if key in part.get("properties", ()):
            schemas.insert(0, part["properties"][key])
        return schemas or [part.get("additionalProperties", {})]

    def _others(self, parts: list[Schema], keys: list[Text], listed: list[str]) -> list[OtherMembers]:
        """Splits the keys that are not listed by which of the patterns they match."""
        regexes = {
            source: self._regex(source, part, "patternProperties")
            for part in parts
            for source in part.get("patternProperties", ())
        }
        kinds: list[tuple[Text, set[str]]] = [(key, set()) for key in keys]
        for source, regex in regexes.items():
            self._budget.spend(sum(4 + 2 * len(key.wanted) + len(key.unwanted) // 4 for key, _ in kinds))
            split = []
            for key, sources in kinds:
                if inside := self._possible(replace(key, wanted=(*key.wanted, regex))):
                    split.append((inside, {*sources, source}))
                if outside := self._possible(replace(key, unwanted=(*key.unwanted, regex, _SEVERAL_LINES))):
                    split.append((outside, sources))
            kinds = sorted(split, key=lambda kind: len(kind[1]))[:_MOST_KINDS_OF_KEY]
        others = []
        for key, sources in kinds:
            schemas = []
            for part in parts:
                matching = [
                    each for source, each in part.get("patternProperties", {}).items() if source in sources
                ]
                schemas += matching or [part.get("additionalProperties", {})]
            if not self._are_all_listed(key, listed):
                others.append(OtherMembers(key, self._value(schemas)))
        return others

    def _are_all_listed(self, key: Text, listed: list[str]) -> bool:
        if not listed or not key.wanted:
            return False
        matching = [tree.literal(each) for each in listed if key.allows(each, self._budget.spend)]
        return bool(matching) and not self._possible(replace(key, unwanted=(*key.unwanted, *matching)))

    def _pass_over(self, keyword: str, part: Part, reason: str = "cannot be enforced") -> None:
        self.unenforced[Flaw(keyword, self._normalized.pointers.get(id(part), "#"), reason)] = None


def _forks(choice: _Choice, part: Schema, keyword: str) -> Iterator[_Choice]:
    for number, branch in enumerate(part[keyword]):
        pending = [*choice.pending, (branch, len(choice.path))]
        taken = {id(part): number} if keyword == "oneOf" else {}
        yield _Choice(dict(choice.parts), pending, list(choice.path), choice.branches | taken)


def _each(parts: list[Schema], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _item(part: Schema, index: int) -> Part:
    first = part.get("prefixItems", ())
    schema: Part = first[index] if index < len(first) else part.get("items", {})
    return schema


def _constrains(part: Schema, keyword: str, types: set[str]) -> bool:
    """Says whether a keyword that cannot be enforced could rule out a value of these types."""
    if keyword == "if":
        return "then" in part or "else" in part
    if keyword == "not":
        return part[keyword] is not False
    return TYPE_OF_KEYWORD[keyword] in types and (keyword == "contains" or part[keyword] != {})


def _least_common_multiple(one: Fraction | None, other: Fraction) -> Fraction:
    if one is None:
        return other
    return Fraction(math.lcm(one.numerator, other.numerator), math.gcd(one.denominator, other.denominator))
