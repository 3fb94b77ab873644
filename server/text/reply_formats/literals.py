"""Values as a model writes them in a call that is not JSON, and their streaming translation to JSON."""

import json
import re
from dataclasses import dataclass
from typing import Any

from octavo.server.text.reply_formats.patterns import quoted

_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux])")
_PLAIN = {quote: re.compile(rf"[^\\{quote}]*") for quote in "'\""}


@dataclass(frozen=True)
class Notation:
    """A way to write values. Each also takes JSON's and Python's words for true, false and null.

    Strings have Python's quotes and escapes, which include JSON's. With `delimiters`, as in Gemma 4, a string
    instead stands between those with no escapes, and an object's keys are bare.
    """

    delimiters: tuple[str, str] | None = None

    def write(self, value: Any) -> str:
        comma, colon = (",", ":") if self.delimiters else (", ", ": ")
        match value:
            case str():
                return value.join(self.delimiters) if self.delimiters else quoted(value)
            case list():
                return f"[{comma.join(map(self.write, value))}]"
            case dict():
                members = (self.write_key(key) + colon + self.write(item) for key, item in value.items())
                return f"{{{comma.join(members)}}}"
        return json.dumps(value) if self.delimiters else repr(value)

    def write_key(self, key: str) -> str:
        return key if self.delimiters else quoted(key)


PYTHON = Notation()


class LiteralReader:
    """Translates one value to JSON as its text arrives. Text that is no value gives text that is no JSON."""

    def __init__(self, notation: Notation) -> None:
        self.done = False
        self._delimiters = notation.delimiters
        self._brackets: list[str] = []  # those that are open
        self._closing_quote = ""  # of the string that is open
        self._expects_key = False

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the JSON, and the rest of the text, which the next call must start with."""
        written = []
        at = 0
        while at < len(text) and not self.done:
            piece, end = self._read_in_string(text, at) if self._closing_quote else self._read_token(text, at)
            if end == at:
                break
            written.append(piece)
            at = end
        return "".join(written), text[at:]

    def _read_token(self, text: str, at: int) -> tuple[str, int]:
        character = text[at]
        if character.isspace():
            return character, at + 1
        if self._delimiters and self._expects_key and character != "}":
            if (colon := text.find(":", at)) < 0:
                return "", at
            self._expects_key = False
            return quoted(text[at:colon].rstrip()), colon
        if self._delimiters:
            opening, closing = self._delimiters
            if text.startswith(opening, at):
                self._closing_quote = closing
                return '"', at + len(opening)
            if len(text) - at < len(opening) and opening.startswith(text[at:]):
                return "", at
        elif character in _PLAIN:
            self._closing_quote = character
            return '"', at + 1
        if word := _matched(_WORD, text, at):
            if at + len(word) == len(text):  # it may go on
                return "", at
            self.done = not self._brackets
            return _JSON_WORDS.get(word, word), at + len(word)
        if character in "[{":
            self._brackets.append(character)
        elif character in "]}":
            self._brackets[-1:] = []
            self.done = not self._brackets
        self._expects_key = character in "{," and self._brackets[-1:] == ["{"]
        return character, at + 1

    def _read_in_string(self, text: str, at: int) -> tuple[str, int]:
        quote = self._closing_quote
        if text.startswith(quote, at):
            self._closing_quote = ""
            self.done = not self._brackets
            return '"', at + len(quote)
        if self._delimiters:
            end = at + length_before(quote, text[at:])
            return escaped(text[at:end]), end
        if plain := _matched(_PLAIN[quote], text, at):
            return escaped(plain), at + len(plain)
        escape = _matched(_ESCAPE, text, at)
        return escape.replace("\\'", "'").replace("\\x", "\\u00"), at + len(escape)


def escaped(text: str) -> str:
    """Writes text as a part of a JSON string."""
    return quoted(text)[1:-1]


def length_before(marker: str, text: str) -> int:
    """Counts the characters that are sure to come before a marker, however the text goes on."""
    if (found := text.find(marker)) >= 0:
        return found
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))


def _matched(regex: re.Pattern[str], text: str, at: int) -> str:
    match = regex.match(text, at)
    return match[0] if match else ""
