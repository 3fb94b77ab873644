"""What a schema comes to once its references and combinations are worked out.

A `Value` may have any one of its shapes, and each shape is of one type. They form a graph, which has cycles
if the schema recurses, so they compare by identity.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from octavo.server.json_schema.regexes.automaton import Spend, matches
from octavo.server.json_schema.regexes.tree import Regex

JSON_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
Scalar: TypeAlias = str | int | float | bool | None


class Flaw(NamedTuple):
    """A keyword that is malformed, or that a grammar cannot enforce."""

    keyword: str
    pointer: str  # to the schema that has it
    reason: str = "cannot be enforced"

    def __str__(self) -> str:
        return f"{self.keyword} at {self.pointer!r:.300} {self.reason}"


class OverBudget(Exception):
    pass


class Budget:
    """Steps of work, of a few microseconds each. A short schema can stand for an enormous grammar."""

    def __init__(self, steps: int) -> None:
        self._steps_left = steps

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise OverBudget


@dataclass(eq=False)
class Value:
    shapes: list["Shape"] = field(default_factory=list)  # with none, no value is allowed


@dataclass(eq=False)
class Literals:
    values: list[Scalar]


@dataclass(eq=False)
class Text:
    wanted: tuple[Regex, ...] = ()  # it matches all of these
    unwanted: tuple[Regex, ...] = ()  # and none of these
    least: int = 0  # characters
    most: int | None = None

    @property
    def is_free(self) -> bool:
        return not (self.wanted or self.unwanted or self.least) and self.most is None

    def allows(self, text: str, spend: Spend) -> bool:
        return (
            self.least <= len(text) <= (math.inf if self.most is None else self.most)
            and all(matches(regex, text, spend) for regex in self.wanted)
            and not any(matches(regex, text, spend) for regex in self.unwanted)
        )


class Bound(NamedTuple):
    limit: Fraction
    is_exclusive: bool


@dataclass(eq=False)
class Number:
    is_integer: bool = False
    lower: Bound | None = None
    upper: Bound | None = None
    step: Fraction | None = None  # it is a multiple of this

    @property
    def is_free(self) -> bool:
        return not (self.lower or self.upper or self.step)

    @property
    def is_possible(self) -> bool:
        if not self.lower or not self.upper:
            return True
        if (step := self.step or (Fraction(1) if self.is_integer else None)) is None:
            return self.allows((self.lower.limit + self.upper.limit) / 2)
        first = math.ceil(self.lower.limit / step) * step
        return self.allows(first) or self.allows(first + step)

    def allows(self, number: Fraction) -> bool:
        for bound, sign in ((self.lower, 1), (self.upper, -1)):
            if bound and (
                sign * (number - bound.limit) < 0 or (bound.is_exclusive and number == bound.limit)
            ):
                return False
        return not (self.is_integer and number % 1) and not (self.step and number % self.step)


@dataclass(eq=False)
class Array:
    first: list[Value]  # of the items at its start
    rest: Value
    least: int = 0
    most: int | None = None

    def item(self, index: int) -> Value:
        return self.first[index] if index < len(self.first) else self.rest


class OtherMembers(NamedTuple):
    """Members whose keys an object does not list."""

    key: Text
    value: Value


@dataclass(eq=False)
class Object:
    members: dict[str, Value]
    required: set[str]  # all of them are among the members
    others: list[OtherMembers]
    least: int = 0  # members in all
    most: int | None = None
    is_ordered: bool = True  # the schema lists its properties
    wants_others: bool = True  # if not, they are valid but are left out of the grammar

    def __post_init__(self) -> None:
        self.keys = list(self.members)  # that it lists, with any that can have no value and so are pruned


Shape: TypeAlias = Literals | Text | Number | Array | Object


def any_value() -> Value:
    value = Value()
    array = Array([], value)
    members = Object({}, set(), [OtherMembers(Text(), value)])
    value.shapes = [Text(), Number(), Literals([True, False, None]), array, members]
    return value


def children(shape: Shape) -> list[Value]:
    match shape:
        case Array():
            return [*shape.first, shape.rest]
        case Object():
            return [*shape.members.values(), *(others.value for others in shape.others)]
    return []


def reachable(root: Value) -> Iterator[Value]:
    """Yields a value and all those within it, each once."""
    seen = {root}
    pending = [root]
    for value in pending:  # which grows meanwhile
        yield value
        for shape in value.shapes:
            for child in children(shape):
                if child not in seen:
                    seen.add(child)
                    pending.append(child)


def allows_scalar(shape: Shape, scalar: Scalar, spend: Spend) -> bool:
    match shape:
        case Literals():
            spend(len(shape.values) // 8)
            return identity(scalar) in map(identity, shape.values)
        case Text():
            return isinstance(scalar, str) and shape.allows(scalar, spend)
        case Number() if isinstance(scalar, int | float) and not isinstance(scalar, bool):
            return shape.allows(exact(scalar))
    return False


def identity(scalar: Scalar) -> tuple[bool, Scalar]:
    """Gives a key under which scalars are equal as in JSON, where true is not 1."""
    return isinstance(scalar, bool), scalar


def exact(number: float) -> Fraction:
    """Takes a number as it was written, so that 0.1 is a tenth."""
    return Fraction(repr(number)) if isinstance(number, float) else Fraction(number)


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")
