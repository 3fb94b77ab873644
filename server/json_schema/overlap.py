"""Finds each `oneOf` whose branches may overlap. Any other means the same as `anyOf`."""

from collections.abc import Iterator
from itertools import combinations

from octavo.server.json_schema.merge import Alternative
from octavo.server.json_schema.regexes import tree
from octavo.server.json_schema.regexes.automaton import has_match
from octavo.server.json_schema.shapes import (
    Array,
    Budget,
    Literals,
    Number,
    Object,
    OverBudget,
    Shape,
    Text,
    Value,
    allows_scalar,
    identity,
)

_DEEPEST = 4  # levels of objects and arrays in which to look for what tells two branches apart


def overlapping(alternatives: list[Alternative], budget: Budget) -> Iterator[int]:
    """Yields the id of each schema with such a `oneOf`, among the alternatives of one value."""
    unions = dict.fromkeys(union for each in alternatives for union in each.branches)
    for union in unions:
        branches: dict[int, Value] = {}
        for each in alternatives:
            if union in each.branches:
                branches.setdefault(each.branches[union], Value()).shapes.extend(each.shapes)
        try:
            if not _Comparison(budget).are_all_apart(list(branches.values())):
                yield union
        except OverBudget:
            yield union


class _Comparison:
    """Each method says True only if it is sure that no value is on both sides."""

    def __init__(self, budget: Budget) -> None:
        self._spend = budget.spend

    def are_all_apart(self, values: list[Value]) -> bool:
        if _have_distinct_literals(values):
            return True
        shapes = [shape for value in values for shape in value.shapes]
        if (
            len(shapes) == len(values)
            and (objects := [each for each in shapes if isinstance(each, Object)]) == shapes
        ):
            tags = set.intersection(*(each.required for each in objects))
            if any(_have_distinct_literals([each.members[tag] for each in objects]) for tag in tags):
                return True
        return all(self._values(one, other, _DEEPEST) for one, other in combinations(values, 2))

    def _values(self, one: Value, other: Value, depth: int) -> bool:
        self._spend(1)
        return all(self._shapes(left, right, depth) for left in one.shapes for right in other.shapes)

    def _shapes(self, one: Shape, other: Shape, depth: int) -> bool:
        self._spend(1)
        match one, other:
            case (Literals(values), shape) | (shape, Literals(values)):
                self._spend(len(values))
                return not any(allows_scalar(shape, value, self._spend) for value in values)
            case Text() as left, Text() as right:
                if _counts_differ(left, right):
                    return True
                sizes = [tree.repeat(tree.ANY_CHARACTER, each.least, each.most) for each in (left, right)]
                return not has_match([*left.wanted, *right.wanted, *sizes], (), self._spend)
            case Number() as left, Number() as right:
                is_integer = left.is_integer or right.is_integer
                crossed = (
                    Number(is_integer, left.lower, right.upper),
                    Number(is_integer, right.lower, left.upper),
                )
                return not all(each.is_possible for each in crossed)
            case Array() as left, Array() as right:
                present = min(max(left.least, right.least), 1 + max(len(left.first), len(right.first)))
                return _counts_differ(left, right) or (
                    depth > 0
                    and any(self._values(left.item(at), right.item(at), depth - 1) for at in range(present))
                )
            case Object() as left, Object() as right:
                return _counts_differ(left, right) or (
                    depth > 0
                    and any(
                        self._values(self._member(left, key), self._member(right, key), depth - 1)
                        for key in sorted(left.required | right.required)
                    )
                )
        return True

    def _member(self, shape: Object, key: str) -> Value:
        if key in shape.members:
            return shape.members[key]
        values = (others.value for others in shape.others if others.key.allows(key, self._spend))
        return Value([each for value in values for each in value.shapes])


def _have_distinct_literals(values: list[Value]) -> bool:
    """The quick test for the usual union, which may have hundreds of branches."""
    shapes = [shape for value in values for shape in value.shapes]
    listed = [identity(each) for shape in shapes if isinstance(shape, Literals) for each in shape.values]
    return all(isinstance(shape, Literals) for shape in shapes) and len(set(listed)) == len(listed)


def _counts_differ(one: Text | Array | Object, other: Text | Array | Object) -> bool:
    return any(each.most is not None and each.most < max(one.least, other.least) for each in (one, other))
