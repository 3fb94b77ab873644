"""Tool-call parsing: turns the text of a reply's calls into names and JSON arguments, as it streams.

The grammar holds the calls to their syntax, so none here is malformed, though the last may be cut off.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from octavo.server.json_schema.shapes import JSON_TYPES, type_of
from octavo.server.text.reply_formats.literals import LiteralReader, escaped, length_before
from octavo.server.text.reply_formats.parameters import OTHER_KEYS, ArgumentTypes
from octavo.server.text.reply_formats.patterns import FREE_KEY, fill, quoted, to_regex
from octavo.server.text.reply_formats.reply_form import ReplyForm
from octavo.server.text.reply_formats.reply_format import Member, MemberSyntax

_LONGEST_SCALAR = 64  # characters. A bare value that is longer is no number, and can be streamed as a string.
_ANY_TYPE = frozenset(JSON_TYPES)


@dataclass(slots=True)
class ToolCallDelta:
    """What is new in one tool call. Only its first delta has an id and a name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class CallParser:
    """Parses all the calls of one reply. It passes over whatever stands between them."""

    def __init__(self, form: ReplyForm) -> None:
        syntax = form.format.tools
        names = _any_of(form.tools)
        starts = to_regex((*map(str.lstrip, syntax.openings), *syntax.separators))
        # With nothing after a name, it takes the next character to tell `get` from `get_all`.
        after = to_regex(syntax.before_arguments, names) if all(syntax.before_arguments) else r"(?=[^\w.:/-])"
        self._header = re.compile(f"{starts}({names}){after}")
        self._form = form
        self._buffer = ""
        self._arguments: _JsonArguments | _MemberArguments | None = None
        self.calls = 0  # how many have begun

    def push(self, text: str) -> list[ToolCallDelta]:
        self._buffer += text
        deltas: list[ToolCallDelta] = []
        while True:
            if self._arguments is None:
                if (header := self._header.search(self._buffer)) is None:
                    return deltas
                self._buffer = self._buffer[header.end() :]
                deltas.append(ToolCallDelta(self.calls, id=f"call_{secrets.token_hex(12)}", name=header[1]))
                self.calls += 1
                members = self._form.format.tools.members
                types = self._form.tools[header[1]]
                self._arguments = _MemberArguments(members, types) if members else _JsonArguments()
            arguments, self._buffer = self._arguments.read(self._buffer)
            if arguments:
                deltas.append(ToolCallDelta(self.calls - 1, arguments))
            if not self._arguments.done:
                return deltas
            self._arguments = None


class _JsonArguments:
    """Passes a JSON object on as it was written."""

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = False
        self._after_backslash = False

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the arguments, and the rest of the text."""
        for end, character in enumerate(text, start=1):
            if self._after_backslash:
                self._after_backslash = False
            elif self._in_string:
                self._after_backslash = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if self._depth == 0:
                    self.done = True
                    return text[:end], text[end:]
        return text, ""


class _MemberArguments:
    """Makes a JSON object of arguments that are written one by one.

    It is a state machine. A state returns the JSON that it has made, or None to wait for more text.
    """

    def __init__(self, syntax: MemberSyntax, types: ArgumentTypes) -> None:
        self.done = False
        self._syntax = syntax
        self._types = types
        self._buffer = ""
        self._state: Callable[[], str | None] = self._read_key
        self._has_members = False
        # These are about the value that is being read.
        self._after = ""  # the marker that follows it
        self._other_types: frozenset[str] = frozenset()  # that a bare value may have, besides string
        self._literal = LiteralReader(syntax.notation)
        keys = f"{_any_of(types)}|{FREE_KEY}" if types else FREE_KEY
        self._headers = {
            member: re.compile(to_regex([syntax.separator, ""]) + to_regex([member.before], f"({keys})"))
            for member in (syntax.bare_string, syntax.member)
            if member
        }
        # The header of a key such as `og:title` may begin with a whole header, here that of `og`.
        self._odd_headers = [
            separator + fill(member.before, key)
            for key in types
            if key != OTHER_KEYS and not re.fullmatch(FREE_KEY, key)
            for member in self._headers
            for separator in (syntax.separator, "")
        ]

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the arguments, and the rest of the text, which the next call must start with."""
        self._buffer = text
        written = []
        while not self.done and (piece := self._state()) is not None:
            written.append(piece)
        return "".join(written), self._buffer

    def _read_key(self) -> str | None:
        if self._skip(self._syntax.closing):
            self.done = True
            return "}" if self._has_members else "{}"
        if any(each != self._buffer and each.startswith(self._buffer) for each in self._odd_headers):
            return None
        for member, regex in self._headers.items():
            if header := regex.match(self._buffer):
                self._buffer = self._buffer[header.end() :]
                start = ", " if self._has_members else "{"
                self._has_members = True
                self._start_value(header[1], member)
                return f"{start}{quoted(header[1])}: "
        return None

    def _start_value(self, key: str, member: Member) -> None:
        """Decides how to read a value: by the schema, and by the markers if strings have their own."""
        syntax = self._syntax
        types = self._types.get(key) or self._types.get(OTHER_KEYS, _ANY_TYPE)
        self._after = fill(member.after, key)
        if member == syntax.bare_string and "string" in types:
            self._other_types = types - {"string"} if member == syntax.member else frozenset()
            self._state = self._read_bare_value
        else:
            self._literal = LiteralReader(syntax.notation)
            self._state = self._read_literal

    def _read_bare_value(self) -> str | None:
        """Waits until it is clear whether a bare value is a string."""
        size, has_ended = self._scan_bare_text()
        may_nest = self._other_types & {"array", "object"} and self._buffer.lstrip()[:1] in ("", "[", "{")
        if self._other_types and (size <= _LONGEST_SCALAR or may_nest):
            if not has_ended:
                return None
            if (value := self._as_other_type(self._buffer[:size])) is not None:
                self._buffer = self._buffer[size:]
                self._state = self._read_end
                return value
        self._state = self._read_bare_string
        return '"'

    def _as_other_type(self, text: str) -> str | None:
        value, rest = LiteralReader(self._syntax.notation).read(f"{text} ")
        try:
            parsed = json.loads(value, parse_constant=_refuse_constant)
        except (ValueError, RecursionError):
            return None
        kinds = {type_of(parsed), "number"} if type_of(parsed) == "integer" else {type_of(parsed)}
        return value.strip() if rest.isspace() and kinds & self._other_types else None

    def _read_bare_string(self) -> str | None:
        size, has_ended = self._scan_bare_text()
        text = escaped(self._buffer[:size])
        self._buffer = self._buffer[size:]
        if has_ended:
            self._state = self._read_end
            return f'{text}"'
        return text or None

    def _scan_bare_text(self) -> tuple[int, bool]:
        """Counts the characters that are sure to belong to a bare value, and says whether it ends there."""
        marker = self._after.strip()
        size = min(length_before(marker, self._buffer), length_before(self._after.rstrip(), self._buffer))
        return size, self._buffer.startswith((marker, self._after.rstrip()), size)

    def _read_literal(self) -> str | None:
        value, self._buffer = self._literal.read(self._buffer)
        if self._literal.done:
            self._state = self._read_end
            return value
        return value or None

    def _read_end(self) -> str | None:
        if not self._skip(self._after) and not self._skip(self._after.lstrip()):
            return None
        self._state = self._read_key
        return ""

    def _skip(self, marker: str) -> bool:
        is_there = self._buffer.startswith(marker)
        self._buffer = self._buffer.removeprefix(marker)
        return is_there


def _any_of(texts: Iterable[str]) -> str:
    """Writes a regex that tries the longest text first."""
    return f"(?:{'|'.join(map(re.escape, sorted(texts, key=len, reverse=True)))})"


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
