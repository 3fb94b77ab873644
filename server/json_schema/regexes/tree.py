"""The tree of a regex, and its rewriting as one that a grammar can hold.

Nodes compare by identity, which keeps them cheap as keys.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from octavo.server.json_schema.regexes.charsets import EVERY_CHARACTER, Charset


@dataclass(frozen=True, eq=False)
class Characters:
    """Any one character of a set."""

    charset: Charset


@dataclass(frozen=True, eq=False)
class Sequence:
    items: tuple["Regex", ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    options: tuple["Regex", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Regex"
    least: int
    most: int | None


class Anchor(Enum):
    START = "^"
    END = "$"


@dataclass(frozen=True, eq=False)
class Irregular:
    """What llguidance's regexes lack."""

    name: str  # for the user
    stand_in: "Regex"  # matches whatever it may match, and more


Regex: TypeAlias = Characters | Sequence | Alternation | Repeat | Anchor | Irregular

EMPTY = Sequence(())
NOTHING = Alternation(())  # no text matches it
ANY_CHARACTER = Characters(EVERY_CHARACTER)
ANY_TEXT = Repeat(ANY_CHARACTER, 0, None)


def characters(charset: Charset) -> Regex:
    return Characters(charset) if charset else NOTHING


def sequence(items: Iterable[Regex]) -> Regex:
    flat = [each for item in items for each in (item.items if isinstance(item, Sequence) else (item,))]
    if NOTHING in flat:
        return NOTHING
    return flat[0] if len(flat) == 1 else Sequence(tuple(flat)) if flat else EMPTY


def alternation(options: Iterable[Regex]) -> Regex:
    kept = tuple(option for option in options if option is not NOTHING)
    return kept[0] if len(kept) == 1 else Alternation(kept) if kept else NOTHING


def repeat(item: Regex, least: int, most: int | None) -> Regex:
    if item is NOTHING and least:
        return NOTHING
    return EMPTY if most == 0 or item in (EMPTY, NOTHING) else Repeat(item, least, most)


def literal(text: str) -> Regex:
    return sequence(Characters(((ord(each), ord(each)),)) for each in text)


def lengths(regex: Regex) -> tuple[int, float]:
    """Gives the lengths of the shortest and the longest match."""
    match regex:
        case Characters():
            return 1, 1
        case Sequence(items):
            each = [lengths(item) for item in items]
            return sum(least for least, _ in each), sum(most for _, most in each)
        case Alternation(options):
            each = [lengths(option) for option in options] or [(0, 0)]
            return min(least for least, _ in each), max(most for _, most in each)
        case Repeat(item, least, most):
            shortest, longest = lengths(item)
            return shortest * least, longest and float(longest) * (math.inf if most is None else most)
        case Irregular():
            return lengths(regex.stand_in)
    return 0, 0


def as_whole_text(regex: Regex) -> tuple[Regex, list[str]]:
    """Rewrites a regex that may match any part of a text as one that matches all of it, with no assertions.

    It also names what had to be left out. If anything was, the result matches more texts than the regex does.
    """
    left_out: list[str] = []
    return _padded(regex, ANY_TEXT, ANY_TEXT, left_out), list(dict.fromkeys(left_out))


def _padded(regex: Regex, before: Regex | None, after: Regex | None, left_out: list[str]) -> Regex:
    """Surrounds a regex with what may stand between it and each end of the text. An anchor removes that.

    None means that more of the regex stands there.
    """
    match regex:
        case Anchor() if (before if regex is Anchor.START else after) is not None:
            return (after if regex is Anchor.START else before) or EMPTY
        case Alternation(options) if _has_anchor(regex):
            return alternation(_padded(option, before, after, left_out) for option in options)
        case Repeat(item, least, 1) if _has_anchor(item):
            return _padded(item if least else alternation([item, EMPTY]), before, after, left_out)
        case Sequence() if _has_anchor(regex):
            return _padded_sequence(regex, before, after, left_out)
    return sequence([before or EMPTY, _regular(regex, left_out), after or EMPTY])


def _padded_sequence(
    regex: Sequence, before: Regex | None, after: Regex | None, left_out: list[str]
) -> Regex:
    kept = sequence(_regular(item, left_out) if isinstance(item, Irregular) else item for item in regex.items)
    items = kept.items if isinstance(kept, Sequence) else (kept,)
    start = 0
    end = len(items)
    while before is not None and start < end and items[start] is Anchor.START:
        before = EMPTY
        start += 1
    while after is not None and start < end and items[end - 1] is Anchor.END:
        after = EMPTY
        end -= 1
    if end - start <= 1:
        return _padded(sequence(items[start:end]), before, after, left_out)
    first, *middle, last = items[start:end]
    if (Anchor.START in (*middle, last) and lengths(first)[0]) or (
        Anchor.END in (first, *middle) and lengths(last)[0]
    ):
        return NOTHING
    rest = (_regular(item, left_out) for item in middle)
    return sequence([_padded(first, before, None, left_out), *rest, _padded(last, None, after, left_out)])


def _regular(regex: Regex, left_out: list[str]) -> Regex:
    match regex:
        case Anchor():
            left_out.append(f"{regex.value} in its middle")
            return EMPTY
        case Irregular(name, stand_in):
            left_out.append(name)
            return stand_in
        case Sequence(items):
            return sequence(_regular(item, left_out) for item in items)
        case Alternation(options):
            return alternation(_regular(option, left_out) for option in options)
        case Repeat(item, least, most):
            return repeat(_regular(item, left_out), least, most)
    return regex


def _has_anchor(regex: Regex) -> bool:
    match regex:
        case Sequence(parts) | Alternation(parts):
            return any(map(_has_anchor, parts))
        case Repeat(item):
            return _has_anchor(item)
    return isinstance(regex, Anchor)
