"""Patterns: the fixed text of a reply format, with holes for what varies.

A hole is a control character, so a pattern is an ordinary string. One pattern gives both the grammar's
terminal and the parser's regex, which therefore agree.
"""

import json
import re
from collections.abc import Iterable

NAME = "\x01"  # the tool's name
KEY = "\x02"  # an argument's name
WORD = "\x03"  # something that Octavo has no use for, such as the model's own id for a call
NUMBER = "\x04"  # the same in digits, such as a call's index
SPACE = "\x05"  # a little whitespace, or none

# These mean the same to Python and to llguidance.
_REGEXES = {WORD: "[A-Za-z0-9_-]{1,40}", NUMBER: "[0-9]{1,4}", SPACE: r"[ \t\r\n]{0,4}"}
FREE_KEY = "[A-Za-z0-9_.-]{1,64}"  # an argument's name that the schema does not list
_HOLE = re.compile(f"([{NAME}{KEY}{WORD}{NUMBER}{SPACE}])")
_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z][A-Z_ ]+\]")
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)


def to_regex(patterns: Iterable[str], slot: str = "") -> str:
    """Writes a regex for any of the patterns. `slot` is the regex for a NAME or a KEY."""
    holes = _REGEXES | {NAME: slot, KEY: slot}
    spellings = (
        "".join(holes.get(part) or re.escape(part) for part in _HOLE.split(each)) for each in patterns
    )
    return f"(?:{'|'.join(spellings)})"


def to_lark(patterns: Iterable[str], slot: str = "") -> str:
    """Writes a Lark terminal for any of the patterns. `slot` is the Lark for a NAME or a KEY."""
    holes = {hole: f"/{regex}/" for hole, regex in _REGEXES.items()} | {NAME: slot, KEY: slot}
    spellings = (
        " ".join(holes.get(part) or quoted(part) for part in _HOLE.split(each) if part) or '""'
        for each in patterns
    )
    return f"({' | '.join(spellings)})"


def fill(pattern: str, slot: str, index: int = 0) -> str:
    """Writes a pattern out for the call or the argument that has this name and index."""
    holes = {NAME: slot, KEY: slot, WORD: f"call{index:05}", NUMBER: str(index), SPACE: ""}
    return _HOLE.sub(lambda hole: holes[hole[0]], pattern)


def quoted(text: str) -> str:
    """Writes a string as a literal, which is the same in JSON and in Lark."""
    return json.dumps(text, ensure_ascii=False)


def before_holes(pattern: str) -> str:
    return _HOLE.split(pattern)[0]


def tags(text: str) -> list[re.Match[str]]:
    """Finds what looks like a marker, such as `<tool_call>` or `[TOOL_CALLS]`."""
    return list(_TAG.finditer(text))


def common_prefix(*texts: str) -> str:
    """Finds what the texts all start with, without cutting a tag or a word."""
    return "".join(_common_atoms([_ATOM.findall(text) for text in texts]))


def common_suffix(*texts: str) -> str:
    return "".join(reversed(_common_atoms([_ATOM.findall(text)[::-1] for text in texts])))


def _common_atoms(texts: list[list[str]]) -> list[str]:
    common = []
    for atoms in zip(*texts, strict=False):
        if len(set(atoms)) > 1:
            break
        common.append(atoms[0])
    return common
