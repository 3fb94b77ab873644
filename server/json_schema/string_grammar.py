r"""Writes strings as Lark terminals, with the escapes that their notation has.

A character that has a constraint may be written as itself or as an escape, such as `\u00e9` or `\/`. The
exception is the plain characters, which no encoder escapes: where only they can come, they stand for
themselves. That keeps keys and enums forced, so that their tokens can be drafted.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from octavo.server.json_schema.regexes import tree
from octavo.server.json_schema.regexes.charsets import Charset, contains, intersection, spans, union, without
from octavo.server.json_schema.regexes.tree import Alternation, Characters, Regex, Repeat, Sequence
from octavo.server.json_schema.shapes import Text

_PLAIN = spans("09", "AZ", "az", " ", "_", "-.")
_PLAIN_RUN = re.compile(r"([0-9A-Za-z _.-]+)|(.)", re.DOTALL)
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_FIRST_PAIRED = 0x10000  # from here on, an escape is a pair of surrogates
_LONGEST_INLINE = 40  # characters of Lark. A longer expression gets a name, so that it is written only once.


class Quoting(NamedTuple):
    quote: str  # with none, there are no escapes either
    is_python: bool = False


JSON_QUOTES = Quoting('"')
NO_QUOTES = Quoting("")


class StringWriter:
    """Each method gives a Lark expression for what stands between the quotes."""

    def __init__(self, quoting: Quoting, define: Callable[[str], str]) -> None:
        """`define` gives the name of a terminal with this body."""
        self.quoting = quoting
        self._define = define
        self._written: dict[tuple[Regex, bool], str] = {}

    def literal(self, text: str) -> str:
        if not self.quoting.quote:
            return quoted(text)
        pieces = (
            quoted(plain) if plain else self._characters(spans(other), is_key=True)
            for plain, other in _PLAIN_RUN.findall(text)
        )
        return " ".join(pieces) or '""'

    def text(self, text: Text, *, is_key: bool = False) -> str:
        """A key never escapes a plain character, so that it cannot spell a listed key in another way."""
        regexes = list(text.wanted)
        match regexes:
            case [Repeat(Characters() as item, least, most)]:  # which is far cheaper than an intersection
                bounds = [bound for bound in (most, text.most) if bound is not None]
                regexes = [tree.repeat(item, max(least, text.least), min(bounds, default=None))]
            case _ if text.least or text.most is not None or not regexes:
                regexes.append(tree.repeat(tree.ANY_CHARACTER, text.least, text.most))
        terms = [self._regex(regex, is_key) for regex in regexes]
        terms += [f"~({self._regex(regex, is_key)})" for regex in text.unwanted]
        return terms[0] if len(terms) == 1 else f"({' & '.join(terms)})"

    def _regex(self, regex: Regex, is_key: bool) -> str:
        if (regex, is_key) not in self._written:
            self._written[regex, is_key] = self._write(regex, is_key)
        return self._written[regex, is_key]

    def _write(self, regex: Regex, is_key: bool) -> str:
        match regex:
            case Characters(charset):
                return self._characters(charset, is_key)
            case Sequence(items):
                return " ".join(self._regex(item, is_key) for item in items) or '""'
            case Alternation(options):
                return self._define(" | ".join(self._regex(each, is_key) for each in options) or r"/[^\s\S]/")
            case Repeat(item, least, most):
                return self._define(f"({self._regex(item, is_key)}){counts(least, most)}")
        raise AssertionError(f"{regex} is an assertion")

    def _characters(self, charset: Charset, is_key: bool) -> str:
        lark = _any_spelling(charset, self.quoting, is_key)
        return lark if len(lark) <= _LONGEST_INLINE else self._define(lark)


def quoted(text: str) -> str:
    """Writes a string as a Lark literal."""
    return _ENCODER.encode(text).replace("\x7f", r"\u007f")


def counts(least: int, most: int | None) -> str:
    if (least, most) == (0, None):
        return "*"
    return f"{{{least},{'' if most is None else most}}}"


@lru_cache(1024)
def _any_spelling(charset: Charset, quoting: Quoting, is_key: bool) -> str:
    """Writes a regex for one character of a set."""
    if not quoting.quote:
        return f"/{_class(charset)}/"
    unwritable = spans(quoting.quote, "\\", *([] if quoting.is_python else ["\0\x1f"]))
    escaped = without(charset, _PLAIN) if is_key or charset[-1][1] < 0x80 else charset
    short_escapes = _SHORT_ESCAPES | ({"'": "'"} if quoting.is_python else {})
    letters = spans(*(letter for each, letter in short_escapes.items() if contains(charset, ord(each))))
    escapes = [_class(letters)] if letters else []
    if quoting.is_python and (bytes_ := intersection(escaped, spans("\0\xff"))):
        escapes.append(f"x{_hexadecimal(bytes_, 2)}")
    if units := intersection(escaped, ((0, _FIRST_PAIRED - 1),)):
        escapes.append(f"u{_hexadecimal(units, 4)}")
    for highs, lows in _surrogate_pairs(without(escaped, units)):
        escapes.append(rf"u{_hexadecimal(highs, 4)}\\u{_hexadecimal(lows, 4)}")
    options = [_class(raw)] if (raw := without(charset, unwritable)) else []
    options += [rf"\\({'|'.join(escapes)})"] if escapes else []
    return f"/{'|'.join(options)}/"


def _class(charset: Charset) -> str:
    def spelt(code: int) -> str:
        return chr(code) if code < 0x80 and chr(code).isalnum() else rf"\x{{{code:x}}}"

    ranges = (spelt(first) if first == last else f"{spelt(first)}-{spelt(last)}" for first, last in charset)
    return f"[{''.join(ranges)}]"


def _surrogate_pairs(charset: Charset) -> Iterator[tuple[Charset, Charset]]:
    """Yields sets of first halves, each with the second halves that may follow them."""
    offsets = tuple((first - _FIRST_PAIRED, last - _FIRST_PAIRED) for first, last in charset)
    for lows, highs in _split(offsets, 0x400).items():
        yield (
            tuple((0xD800 + first, 0xD800 + last) for first, last in highs),
            tuple((0xDC00 + first, 0xDC00 + last) for first, last in lows),
        )


def _hexadecimal(numbers: Charset, digits: int) -> str:
    """Writes a regex for the numbers, each with so many digits in either case."""
    if numbers == ((0, 16**digits - 1),):
        return "[0-9a-fA-F]" * digits
    options = []
    for rests, firsts in _split(numbers, 16 ** (digits - 1)).items():
        spelt = "".join(f"{digit:x}" for first, last in firsts for digit in range(first, last + 1))
        options.append(f"[{''.join(dict.fromkeys(spelt + spelt.upper()))}]{_hexadecimal(rests, digits - 1)}")
    return options[0] if len(options) == 1 else f"({'|'.join(options)})"


def _split(numbers: Charset, divisor: int) -> dict[Charset, Charset]:
    """Divides the numbers, and gives each set of remainders with the quotients that have just those."""
    remainders: dict[tuple[int, int], list[tuple[int, int]]] = {}  # by runs of quotients
    for first, last in numbers:
        low, start = divmod(first, divisor)
        high, end = divmod(last, divisor)
        remainders.setdefault((low, low), []).append((start, end if low == high else divisor - 1))
        if low + 1 < high:
            remainders[low + 1, high - 1] = [(0, divisor - 1)]
        if low < high:
            remainders[high, high] = [(0, end)]
    quotients: dict[Charset, list[tuple[int, int]]] = {}
    for run, each in remainders.items():
        quotients.setdefault(tuple(each), []).append(run)
    return {each: union(found) for each, found in quotients.items()}
