"""What one reply may consist of: reasoning, then content or tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from octavo.server.text.reply_formats.known import HERMES
from octavo.server.text.reply_formats.parameters import ArgumentTypes
from octavo.server.text.reply_formats.patterns import before_holes
from octavo.server.text.reply_formats.reply_format import ReplyFormat


class Start(Enum):
    """Where in its format a reply starts, which depends on how the prompt ends."""

    TURN = auto()  # it has reasoning if it starts with that marker
    REASONING = auto()  # the prompt has opened the reasoning
    ANSWER = auto()  # there is no reasoning, or the prompt has closed it
    CONTENT = auto()  # the prompt has begun the content


@dataclass(frozen=True)
class ReplyForm:
    """The parts that one request's reply may have. Its grammar and `ReplyParser` both follow from it.

    The default is plain text, all of which is content.
    """

    format: ReplyFormat = ReplyFormat(HERMES)  # noqa: RUF009, as it is frozen
    start: Start = Start.CONTENT
    structured: bool = False  # for structured output, the content must match the rule named "content"
    # By name. The arguments of tool n must match the rule named "tool_n".
    tools: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    parallel: bool = True  # whether there may be several tool calls

    @property
    def constrained(self) -> bool:
        """Whether the reply needs a grammar."""
        return self.structured or bool(self.tools)

    @property
    def is_marked(self) -> bool:
        """Whether the content has markers of its own."""
        return self.format.content is not None

    @property
    def allows_padding(self) -> bool:
        """Whether whitespace may come before a marker. In unmarked structured output it would be content."""
        return self.is_marked or not self.structured

    @property
    def calls_may_follow_text(self) -> bool:
        """Whether the trigger starts a call wherever it stands in unmarked content."""
        syntax = self.format.tools
        return bool(syntax.trigger) and syntax.may_follow_text and not self.structured and not self.is_marked

    @cached_property
    def reasoning_starts(self) -> tuple[str, ...]:
        starts = self.format.reasoning.starts
        return tuple(dict.fromkeys([*starts, *(start.lstrip() for start in starts)]))

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        """The strings that start a tool call, and so are never content."""
        syntax = self.format.tools
        if not self.tools or (self.structured and self.tool_choice == "none"):
            return ()
        if self.calls_may_follow_text:
            return (syntax.trigger,)
        # An answer may begin as a call does, so it takes a tool's name to tell them apart.
        after_names = {after if self.structured else after[:1] for after in syntax.before_arguments}
        headers = {
            before_holes(opening + name + after)
            for opening in syntax.openings
            for name in self.tools
            for after in after_names
        }
        if syntax.trigger:
            headers.add(syntax.trigger)
        return tuple(sorted(header.lstrip() if self.allows_padding else header for header in headers))
