"""Finds what a `$ref` refers to, within the one document. Nothing is ever fetched."""

from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LONGEST_URI = 2000  # since nested ids add up


class Place(NamedTuple):
    """A part of the user's schema."""

    node: Any
    pointer: str  # such as #/properties/a
    base: str  # the URI that its references are relative to

    def child(self, step: str | int) -> "Place":
        return _place(
            self.node[step], f"{self.pointer}/{str(step).replace('~', '~0').replace('/', '~1')}", self.base
        )


class References:
    def __init__(self, schema: dict[str, Any]) -> None:
        self.root = _place(schema, "#", "")

    def resolve(self, reference: str, base: str) -> Place | None:
        address, _, fragment = reference.partition("#")
        uri = _joined(base, address)
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{uri}#{fragment}") or _follow(self.root, f"/{fragment}")
        document = self.root if uri == self.root.base else self._named.get(uri)
        found = document and _follow(document, fragment)
        # Many schemas give ids to their parts, and still mean a pointer to start from the top.
        return found or (None if address else _follow(self.root, fragment))

    @cached_property
    def has_rival_anchors(self) -> bool:
        """Whether what a dynamic reference means could depend on the way that leads to it."""
        nodes = {id(place.node): place.node for place in self._named.values()}.values()
        names = [
            str(node[key]) for node in nodes for key in ("$dynamicAnchor", "$recursiveAnchor") if key in node
        ]
        return len(set(names)) < len(names)

    @cached_property
    def _named(self) -> dict[str, Place]:
        """The parts that have an id or an anchor, by URI."""
        named: dict[str, Place] = {}
        pending = [(self.root, False)]
        for place, holds_names in pending:  # which grows meanwhile
            node = place.node
            if isinstance(node, list):
                pending += [(place.child(index), False) for index in range(len(node))]
            elif isinstance(node, dict):
                named.setdefault(place.base, place)
                for anchor in (_id(node).partition("#")[2], node.get("$anchor"), node.get("$dynamicAnchor")):
                    if anchor and isinstance(anchor, str):
                        named.setdefault(f"{place.base}#{anchor}", place)
                pending += [
                    (place.child(key), key in _NAMED_SCHEMAS and not holds_names)
                    for key, value in node.items()
                    if isinstance(value, dict | list) and (holds_names or key not in _DATA_KEYWORDS)
                ]
        return named


def _place(node: Any, pointer: str, base: str) -> Place:
    address = _id(node).partition("#")[0] if isinstance(node, dict) else ""
    return Place(node, pointer[-_LONGEST_URI:], _joined(base, address))


def _id(node: dict[str, Any]) -> str:
    name = node.get("$id", node.get("id"))
    return name if isinstance(name, str) else ""


def _joined(base: str, address: str) -> str:
    try:
        return urldefrag(urljoin(base, address)).url[:_LONGEST_URI] if address else base
    except ValueError:
        return address


def _follow(place: Place, pointer: str) -> Place | None:
    for step in pointer.split("/")[1:]:
        keys = [each.replace("~1", "/").replace("~0", "~") for each in (unquote(step), step)]
        node = place.node
        if isinstance(node, dict) and (present := [key for key in keys if key in node]):
            place = place.child(present[0])
        elif isinstance(node, list) and step.isdecimal() and len(step) < 9 and int(step) < len(node):
            place = place.child(int(step))
        elif pointer != "/":
            return None
    return place
