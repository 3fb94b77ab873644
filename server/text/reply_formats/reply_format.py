"""How one model marks the reasoning, the content and the tool calls of its replies.

The markers are patterns (see `patterns`). Where there is a tuple of them, the model may write any, and the
first is the chat template's own.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.server.text.chat import REASONING_EFFORTS
from octavo.server.text.reply_formats.literals import PYTHON, Notation
from octavo.server.text.reply_formats.patterns import fill


class Block(NamedTuple):
    """The markers around a part of a reply."""

    starts: tuple[str, ...]
    end: str


class Member(NamedTuple):
    """The markers around one argument's value. Those before it have its KEY."""

    before: str
    after: str = ""


@dataclass(frozen=True)
class MemberSyntax:
    """Arguments that are written one by one, and not as JSON: `member (separator member)* closing`."""

    member: Member
    separator: str
    closing: str
    bare_string: Member | None = None  # for a string, if it is written with no quotes or escapes
    notation: Notation = PYTHON  # of the other values


@dataclass(frozen=True)
class ToolSyntax:
    """The fixed text around a model's tool calls, which are written as:

    opening NAME before_arguments ARGUMENTS (separator NAME before_arguments ARGUMENTS)* closing
    """

    openings: tuple[str, ...]
    before_arguments: tuple[str, ...]
    separators: tuple[str, ...]  # with none, a reply has only one call
    closings: tuple[str, ...]
    members: MemberSyntax | None = None  # if None, the arguments are a JSON object
    trigger: str = ""  # a model that has written this start of an opening is making a call
    may_follow_text: bool = True  # whether the trigger counts after some content too

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Writes calls as the model would. Each is a name and its arguments."""
        if len(calls) > 1 and not self.separators:
            return "\n".join(self.write([call]) for call in calls)
        text = ""
        for index, (name, arguments) in enumerate(calls):
            start = self.separators[0] if index else self.openings[0]
            text += fill(start, name, index) + name + fill(self.before_arguments[0], name, index)
            text += self._write_arguments(arguments)
        return text + fill(self.closings[0], "", len(calls) - 1)

    def _write_arguments(self, arguments: Any) -> str:
        syntax = self.members
        if syntax is None:
            return json.dumps(arguments, ensure_ascii=False)
        members = []
        for key, value in arguments.items():
            if isinstance(value, str) and syntax.bare_string:
                member = syntax.bare_string
            else:
                member = syntax.member
                value = syntax.notation.write(value)
            members.append(fill(member.before, key) + value + fill(member.after, key))
        return syntax.separator.join(members) + syntax.closing

    def patterns(self) -> Iterator[str]:
        yield from (*self.openings, *self.before_arguments, *self.separators, *self.closings)
        if syntax := self.members:
            yield from (*syntax.member, *(syntax.bare_string or ()), syntax.separator, syntax.closing)
            yield from syntax.notation.delimiters or ()


THINK = Block(("<think>",), "</think>\n\n")


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is reasoning, then content, then tool calls, and any of them may be absent."""

    tools: ToolSyntax
    reasoning: Block = THINK  # the whitespace after its end belongs to the marker
    # Some formats, such as Harmony, mark the content too, and mark it otherwise if tool calls follow it.
    content: Block | None = None
    preamble: Block | None = None
    sign_off: str = ""  # may follow unmarked content, and is no part of it though it is no end token
    efforts: tuple[str, ...] = REASONING_EFFORTS  # that such a model knows

    @property
    def description(self) -> str:
        """Names the kind of tool call, for the banner."""
        tools = self.tools
        if tools.members is None:
            kind = "JSON"
        elif tools.members.bare_string:
            kind = "tagged parameters"
        else:
            kind = "delimited parameters" if tools.members.notation.delimiters else "Python calls"
        marker = tools.trigger if tools.may_follow_text else ""
        return f"{kind} after {marker!r}" if marker else kind

    def text_patterns(self) -> Iterator[str]:
        """Yields the markers that a reply may have even if there are no tools."""
        for block in (self.reasoning, self.content, self.preamble):
            if block:
                yield from (*block.starts, block.end)
        yield self.sign_off
