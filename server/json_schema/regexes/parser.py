"""Parses a schema's `pattern`.

JSON Schema prescribes JavaScript's syntax, but pydantic's users write Rust's or Python's. Their spellings are
taken too, where JavaScript would make no sense of them. Each character class means what it does in
JavaScript.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from octavo.server.json_schema.regexes import charsets, tree
from octavo.server.json_schema.regexes.charsets import EVERY_CHARACTER, Charset, complement, spans, union
from octavo.server.json_schema.regexes.tree import ANY_TEXT, EMPTY, Anchor, Irregular, Regex

LARGEST_COUNT = 1 << 24  # of a repeat. No reply is that long, and llguidance's counts have 32 bits.
_DEEPEST = 60
_CLASS_STEPS = 8  # to write a set with all its escapes
_PROPERTY_STEPS = 200  # since the first look-up of one goes through all of Unicode
_CASE_STEPS = 400  # likewise for a set with ranges, through the characters that have a case

_LINE_ENDS = spans("\n", "\r", "\u2028\u2029")
_SHORTHANDS = {
    "d": spans("09"),
    "w": spans("09", "AZ", "az", "_"),
    "s": spans(
        "\t\r", " ", "\xa0", "\u1680", "\u2000\u200a", "\u2028\u2029", "\u202f", "\u205f", "\u3000", "\ufeff"
    ),
}
_POSIX = {
    "alnum": spans("09", "AZ", "az"),
    "alpha": spans("AZ", "az"),
    "ascii": spans("\0\x7f"),
    "blank": spans("\t", " "),
    "cntrl": spans("\0\x1f", "\x7f"),
    "digit": spans("09"),
    "graph": spans("!~"),
    "lower": spans("az"),
    "print": spans(" ~"),
    "punct": spans("!/", ":@", "[`", "{~"),
    "space": spans("\t\r", " "),
    "upper": spans("AZ"),
    "word": _SHORTHANDS["w"],
    "xdigit": spans("09", "AF", "af"),
}
_CONTROLS = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}

_QUANTIFIER = re.compile(r"(?:([*+?])|\{(?=,?[0-9])([0-9]{0,20})(, ?)?([0-9]{0,20})\})\??")
_FLAGS = re.compile(r"\?(?=[a-zU:-])([imsuxU]*)(?:-([imsxU]+))?([:)])")
_LOOK_AROUND = re.compile(r"\?<?[=!]")
_GROUP_NAME = re.compile(r"\?P?<([\w$]+)>")
_BACK_REFERENCE = re.compile(r"\\([1-9][0-9]?)|\\k<([\w$]+)>|\(\?P=(\w+)\)")
_ANCHOR = re.compile(r"[$^]|\\[AZz]")
_BOUNDARY = re.compile(r"\\[bB]")
_IGNORED = re.compile(r"(?:\s|#.*)*")
_POSIX_CLASS = re.compile(rf"\[:(\^?)({'|'.join(_POSIX)}):\]")
_FIRST_BRACKET = re.compile(r"\](?=(?:\\.|[^\\\[\]])*\])")  # JavaScript's [] and [^] have no second one
_PROPERTY = re.compile(r"([pP])(?:\{([\w =:^&.-]{1,60})\}|([A-Z]))")
_SURROGATE_PAIR = re.compile(r"u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_HEX_CODE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|[xu]\{([0-9a-fA-F]{1,6})\}")
_OCTAL_CODE = re.compile(r"[0-3][0-7]{0,2}")
_CONTROL_LETTER = re.compile(r"c([A-Za-z])")


class Pattern(NamedTuple):
    regex: Regex  # matches a whole text, and has no assertions
    left_out: list[str]  # what `regex` does not enforce
    python: str  # the same pattern in full, to search with


def parse_pattern(source: str, spend: Callable[[int], None] = lambda steps: None) -> Pattern:
    """Raises ValueError, whose message says what is wrong. `spend` is told of the work, and may raise."""
    spend(len(source))
    parser = _Parser(source, spend)
    return Pattern(*tree.as_whole_text(parser.parse()), parser.python())


class _Parser:
    def __init__(self, source: str, spend: Callable[[int], None]) -> None:
        self._source = source
        self._spend = spend
        self._at = 0
        self._flags: frozenset[str] = frozenset()
        self._group_numbers: dict[str, int] = {}  # by name, and by the number as text
        self._num_groups = 0
        self._python: list[str] = []

    def parse(self) -> Regex:
        regex = self._alternation(0)
        if self._at < len(self._source):
            raise ValueError("it has a ) that closes nothing")
        return regex

    def python(self) -> str:
        return "".join(self._python)

    def _alternation(self, depth: int) -> Regex:
        options = [self._sequence(depth)]
        while self._skip("|"):
            self._python.append("|")
            options.append(self._sequence(depth))
        return tree.alternation(options)

    def _sequence(self, depth: int) -> Regex:
        items: list[Regex] = []
        while True:
            if "x" in self._flags:
                self._take(_IGNORED)
            if self._at == len(self._source) or self._source[self._at] in "|)":
                return tree.sequence(items)
            items.append(self._quantified(depth))

    def _quantified(self, depth: int) -> Regex:
        if _QUANTIFIER.match(self._source, self._at):
            raise ValueError("it has a quantifier with nothing to repeat")
        start = len(self._python)
        item = self._atom(depth)
        while quantifier := self._take(_QUANTIFIER):
            depth = _deeper(depth)
            least, most = _counts(quantifier)
            item = tree.repeat(item, least, most)
            self._python.insert(start, "(?:")
            self._python.append(f"){{{least},{'' if most is None else most}}}")
        return item

    def _atom(self, depth: int) -> Regex:
        if self._source[self._at] in "\\(^$" and (special := self._assertion_or_reference()):
            return special
        if self._skip("("):
            return self._group(_deeper(depth))
        if self._skip("["):
            charset = self._class(depth)
        elif self._skip("."):
            charset = EVERY_CHARACTER if "s" in self._flags else complement(_LINE_ENDS)
        else:
            charset = self._cased(self._class_item())
        if len(charset) != 1 or charset[0][1] >= 0xD800:
            charset = charsets.without(charset, ())  # drops any surrogates
        self._spend(0 if _is_single(charset) else _CLASS_STEPS + len(charset) // 8)
        ranges = "".join(rf"\U{first:08x}-\U{last:08x}" for first, last in charset)
        self._python.append(f"[{ranges}]" if ranges else "(?!)")
        return tree.characters(charset)

    def _assertion_or_reference(self) -> Regex | None:
        if anchor := self._take(_ANCHOR):
            if "m" in self._flags and anchor[0] in "^$":
                self._python.append(f"(?m:{anchor[0]})")
                return Irregular("an anchor of a line", EMPTY)
            is_start = anchor[0] in ("^", r"\A")
            self._python.append(r"\A" if is_start else r"\Z")
            return Anchor.START if is_start else Anchor.END
        if boundary := self._take(_BOUNDARY):
            self._python.append(f"(?a:{boundary[0]})")
            return Irregular("a word boundary", EMPTY)
        if reference := self._take(_BACK_REFERENCE):
            number = self._group_numbers.get(reference[reference.lastindex or 0])
            if number:  # in JavaScript, a group that has not matched stands for no text
                self._python.append(rf"(?({number})(?{'i' if 'i' in self._flags else ''}:\{number}))")
            return Irregular("a back-reference", ANY_TEXT)
        return None

    def _group(self, depth: int) -> Regex:
        outer_flags = self._flags
        names = []
        if look_around := self._take(_LOOK_AROUND):
            self._python.append(f"({look_around[0]}")
        elif flags := self._take(_FLAGS):
            self._flags = self._flags.union(flags[1]).difference(flags[2] or "")
            if flags[3] == ")":  # they hold to the end of the enclosing group
                return EMPTY
            self._python.append("(?:")
        else:
            self._num_groups += 1
            name = self._take(_GROUP_NAME)
            names = [str(self._num_groups), *(name.groups() if name else ())]
            self._python.append("(")
        regex = self._alternation(depth)
        if not self._skip(")"):
            raise ValueError("it has a ( that is not closed")
        self._python.append(")")
        self._flags = outer_flags
        self._group_numbers |= {name: int(names[0]) for name in names}
        return Irregular("a look-around", EMPTY) if look_around else regex

    def _class(self, depth: int) -> Charset:
        is_negated = self._skip("^")
        ranges = list(spans("]")) if self._take(_FIRST_BRACKET) else []
        while not self._skip("]"):
            if self._at == len(self._source):
                raise ValueError("it has a [ that is not closed")
            if posix := self._take(_POSIX_CLASS):
                ranges += complement(_POSIX[posix[2]]) if posix[1] else _POSIX[posix[2]]
            elif self._skip("&&["):
                self._spend(len(ranges))
                ranges = list(charsets.intersection(union(ranges), self._class(_deeper(depth))))
            else:
                ranges += self._class_range()
        charset = self._cased(union(ranges))
        return complement(charset) if is_negated else charset

    def _class_range(self) -> Charset:
        first = self._class_item()
        if self._source.startswith("-]", self._at) or not self._skip("-"):
            return first
        last = self._class_item()
        if not _is_single(first) or not _is_single(last):
            return first + spans("-") + last
        if first > last:
            raise ValueError("it has a range whose ends are out of order")
        return ((first[0][0], last[0][0]),)

    def _class_item(self) -> Charset:
        """Reads a character, or an escape that stands for one or for a set."""
        if not self._skip("\\"):
            return spans(self._character())
        if named := self._take(_PROPERTY):
            self._spend(_PROPERTY_STEPS)
            charset = charsets.with_property(named[2] or named[3])
            return complement(charset) if named[1] == "P" else charset
        if pair := self._take(_SURROGATE_PAIR):
            return spans(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if digits := self._take(_HEX_CODE):
            if (code := int(digits[digits.lastindex or 0], 16)) > 0x10FFFF:
                raise ValueError("it has an escape beyond Unicode")
            return ((code, code),)
        if digits := self._take(_OCTAL_CODE):
            return spans(chr(int(digits[0], 8)))
        if control := self._take(_CONTROL_LETTER):
            return spans(chr(ord(control[1]) % 32))
        letter = self._character()
        if letter in "DSW":
            return complement(_SHORTHANDS[letter.lower()])
        return _SHORTHANDS.get(letter) or spans(_CONTROLS.get(letter, letter))

    def _cased(self, charset: Charset) -> Charset:
        if "i" not in self._flags:
            return charset
        self._spend(min(_CASE_STEPS, sum(last - first for first, last in charset) // 16))
        return charsets.in_any_case(charset)

    def _character(self) -> str:
        if self._at == len(self._source):
            raise ValueError("it ends too soon")
        self._at += 1
        return self._source[self._at - 1]

    def _skip(self, text: str) -> bool:
        is_there = self._source.startswith(text, self._at)
        self._at += len(text) if is_there else 0
        return is_there

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._source, self._at):
            self._at = found.end()
        return found


def _counts(quantifier: re.Match[str]) -> tuple[int, int | None]:
    sign, first, comma, second = quantifier.groups()
    if sign:
        return int(sign == "+"), 1 if sign == "?" else None
    least = int(first or 0)
    most = int(second) if second else None if comma else least
    if least > LARGEST_COUNT or (most is not None and most < least):
        raise ValueError("it has a count that is out of order or too large")
    return least, most and min(most, LARGEST_COUNT)


def _deeper(depth: int) -> int:
    if depth == _DEEPEST:
        raise ValueError(f"it nests more than {_DEEPEST} deep")
    return depth + 1


def _is_single(charset: Charset) -> bool:
    return len(charset) == 1 and charset[0][0] == charset[0][1]
