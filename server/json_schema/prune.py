"""Drops the shapes that no finite value has, so that a grammar never leads a reply into a dead end."""

from octavo.server.json_schema.shapes import Array, Object, Shape, Value, any_value, children, reachable


def prune(root: Value) -> None:
    """Leaves only what can be written. If nothing can, the root is left with no shapes."""
    values = list(reachable(root))
    possible = _possible_values(values)
    for value in values:
        value.shapes = [shape for shape in value.shapes if _is_possible(shape, possible)]
    for shape in {shape for value in values for shape in value.shapes}:
        if isinstance(shape, Object):
            shape.members = {key: value for key, value in shape.members.items() if value in possible}
            shape.others = [
                others for others in shape.others if others.value in possible and shape.wants_others
            ]
        elif isinstance(shape, Array) and (room := _room(shape, possible)) is not None:
            shape.most = room if shape.most is None else min(room, shape.most)
            del shape.first[shape.most :]


def make_possible(root: Value) -> None:
    """If nothing can match the root, lets the values within it that are to blame be anything."""
    possible = _possible_values(list(reachable(root)))
    anything = any_value()
    possible.add(anything)
    pending = [] if root in possible else [root]
    seen = {root}

    def mended(value: Value) -> Value:
        if value in possible:
            return value
        if value in seen or not value.shapes:
            return anything
        seen.add(value)
        pending.append(value)
        return value

    while pending:
        for shape in pending.pop().shapes:
            if isinstance(shape, Object):
                shape.members |= {
                    key: mended(each) for key, each in shape.members.items() if key in shape.required
                }
                shape.least = 0
            elif isinstance(shape, Array):
                shape.least = 0


def _possible_values(values: list[Value]) -> set[Value]:
    parents: dict[Value, dict[Value, None]] = {value: {} for value in values}
    for value in values:
        for shape in value.shapes:
            for child in children(shape):
                parents[child][value] = None
    possible: set[Value] = set()
    candidates = values[::-1]
    while candidates:
        found = []
        for value in candidates:
            if any(_is_possible(shape, possible) for shape in value.shapes):
                possible.add(value)
                found.append(value)
        candidates = list(
            {parent: None for each in found for parent in parents[each] if parent not in possible}
        )
    return possible


def _is_possible(shape: Shape, possible: set[Value]) -> bool:
    if isinstance(shape, Object):
        return all(shape.members[key] in possible for key in shape.required) and (
            sum(value in possible for value in shape.members.values()) >= shape.least
            or any(others.value in possible for others in shape.others)
        )
    return not isinstance(shape, Array) or (room := _room(shape, possible)) is None or room >= shape.least


def _room(array: Array, possible: set[Value]) -> int | None:
    """Counts the items before the first that can have no value, if there is one."""
    return next((index for index, item in enumerate(children(array)) if item not in possible), None)
