"""Keeps a user's text from spelling a control token, though a template joins it to real ones in one string.

The tokenizer finds control tokens in the raw text, and normalizes what lies between them afterwards. So an
invisible break inside a spelling hides it, and a first step of normalization takes the break out again. The
text is then split into exactly the tokens that it would have if that control token did not exist.
"""

import json
import re
from itertools import groupby, pairwise
from operator import itemgetter
from os.path import commonprefix
from typing import Any

# Noncharacters, which Unicode sets aside for a program's own use.
_MARKER = "\ufdd0"
_BREAK, _LITERAL_MARKER = _MARKER + "\ufdd1", _MARKER + "\ufdd2"


def escape_marker(text: str) -> str:
    return text.replace(_MARKER, _LITERAL_MARKER)


class Escaper:
    def __init__(self, spellings: list[str]) -> None:
        # The start of a spelling counts too at the end of a text, since what the template puts next may
        # complete it. Templates often trim a text first.
        self._starts = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)
        breakable = sorted(spelling for spelling in spellings if len(spelling) > 1)
        self._first_characters = re.compile(f"(?={_any_of(breakable)})." if breakable else "(?!)", re.DOTALL)

    def __call__(self, text: str) -> str:
        text = escape_marker(text)
        end = len(text.rstrip())
        cuts = {at + 1 for at in range(max(0, end - self._longest), end) if text[at:end] in self._starts}
        cuts.update(match.end() for match in self._first_characters.finditer(text))
        bounds = [0, *sorted(cuts), len(text)]
        return _BREAK.join(text[start:stop] for start, stop in pairwise(bounds))


def _any_of(spellings: list[str]) -> str:
    """Makes a regex of sorted spellings, as a trie, so that thousands take no longer to try than one."""
    shared = commonprefix(spellings)  # noqa: RUF071 (these are not paths)
    if shared == spellings[0]:  # it starts all the others
        return re.escape(shared)
    rests = [spelling[len(shared) :] for spelling in spellings]
    branches = [_any_of(list(group)) for _, group in groupby(rests, key=itemgetter(0))]
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"


def with_unescaping(definition: dict[str, Any]) -> str:
    """The text of a tokenizer.json that undoes the escaping."""
    steps = [
        {"type": "Replace", "pattern": {"String": old}, "content": new}
        for old, new in ((_BREAK, ""), (_LITERAL_MARKER, _MARKER))
    ]
    steps += [definition["normalizer"]] if definition.get("normalizer") else []
    added = [t | {"normalized": False} if t["special"] else t for t in definition.get("added_tokens", [])]
    return json.dumps(
        definition | {"normalizer": {"type": "Sequence", "normalizers": steps}, "added_tokens": added}
    )
