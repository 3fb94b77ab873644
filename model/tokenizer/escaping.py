"""Keeps a user's text from spelling a control token, though a template joins it to real ones in one string.

The tokenizer finds control tokens in the raw text, and normalizes what lies between them afterwards. So an
invisible break inside a spelling hides it, and a first step of normalization takes the break out again. The
text is then split into exactly the tokens that it would have if that control token did not exist.
"""

import json
import re
from itertools import pairwise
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
        starts = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._spellings, self._starts = frozenset(spellings), frozenset(starts)
        self._lengths = sorted({len(spelling) for spelling in spellings})
        openings = {re.escape(spelling[:2]) for spelling in spellings if len(spelling) > 1}
        self._openings = re.compile(f"(?={'|'.join(openings)})." if openings else "(?!)", re.DOTALL)

    def __call__(self, text: str) -> str:
        text = escape_marker(text)
        end = len(text.rstrip())
        longest = max(self._lengths, default=0)
        cuts = {at + 1 for at in range(max(0, end - longest), end) if text[at:end] in self._starts}
        for match in self._openings.finditer(text):
            if any(text[match.start() : match.start() + n] in self._spellings for n in self._lengths):
                cuts.add(match.end())
        bounds = [0, *sorted(cuts), len(text)]
        return _BREAK.join(text[start:stop] for start, stop in pairwise(bounds))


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
