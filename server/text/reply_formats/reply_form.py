"""What a reply may consist of: reasoning, then content, tool calls or both. And the grammar for that."""

import json
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from octavo.server.text.reply_formats.tool_syntax import HERMES, ToolSyntax

THINK, END_THINK, AFTER_THINKING = "<think>", "</think>", "\n\n"
# The grammar of structured content with no reasoning before it. A regex may well match the tag that starts
# reasoning, so this one must be ruled out once the parser has seen that tag.
AT_ONCE = "content at once"
_SPACE = r"/[ \t\r\n]/"


class Reasoning(Enum):
    NEVER = auto()
    POSSIBLE = auto()  # if the reply starts with the tag
    BEGUN = auto()  # the prompt ends with the tag


@dataclass(frozen=True)
class ReplyForm:
    """The default is plain text, all of which is content."""

    reasoning: Reasoning = Reasoning.NEVER
    structured: bool = False  # the content must match the rule named "content"
    tools: tuple[str, ...] = ()  # the arguments of tool n must match the rule named "tool_n"
    tool_choice: Literal["none", "auto", "required"] = "auto"
    parallel: bool = True
    syntax: ToolSyntax = HERMES

    @property
    def constrained(self) -> bool:
        return self.structured or bool(self.tools)

    @property
    def calls_after_text(self) -> bool:
        return self.syntax.after_text and not self.structured

    @property
    def triggers(self) -> tuple[str, ...]:
        """Text that is never content."""
        syntax = self.syntax
        if not self.tools or (self.structured and self.tool_choice == "none"):
            return ()
        if self.calls_after_text:
            return syntax.triggers
        # An answer in JSON may begin as a call does, so it takes a tool's name to tell them apart.
        after = syntax.middle if self.structured else syntax.middle[:1]
        heads = (start + name + after for start in syntax.openings for name in self.tools)
        return (*heads, *syntax.triggers)

    @cached_property
    def trigger_bytes(self) -> tuple[bytes, ...]:
        return tuple(trigger.encode() for trigger in self.triggers)

    @cached_property
    def call_head(self) -> re.Pattern[bytes]:
        """Matches a call up to its arguments, and captures the tool's name."""
        syntax = self.syntax
        starts = "|".join(map(re.escape, (*syntax.openings, syntax.between)))
        names = "|".join(map(re.escape, self.tools))
        return re.compile(f"(?:{starts})({names}){re.escape(syntax.middle)}".encode())

    def grammars(self) -> dict[str, str]:
        """In Lark. A reply must match one of them."""
        answers, direct = {}, {}
        if self.structured and self.tool_choice != "required":
            answers["content"] = "answer: @content"
            direct = {AT_ONCE: "start: @content"} if self.reasoning is Reasoning.POSSIBLE else {}
        elif self.tool_choice != "required":
            answers["text"] = f"answer: TEXT\nTEXT: FREE & ~({_SPACE}* ({_any_of(self.triggers)}) ANY)"
        if self.tools and self.tool_choice != "none":
            answers["calls"] = self._calls()
        shared = f"FREE: {self._free()}\nANY: /(?s:.*)/"
        return direct | {name: f"{self._start(name)}\n{rules}\n{shared}" for name, rules in answers.items()}

    def _start(self, answer: str) -> str:
        rest = f"ANY {_quoted(END_THINK)}\nthought: thinking {_quoted(AFTER_THINKING)}"
        match self.reasoning:
            case Reasoning.BEGUN:
                return f"start: thought answer\nthinking[lazy]: {rest}"
            case Reasoning.POSSIBLE:
                optional = "?" * (answer != "content")
                return f"start: thought{optional} answer\nthinking[lazy]: {_quoted(THINK)} {rest}"
        return "start: answer"

    def _free(self) -> str:
        """Text that is not the start of reasoning, and has no stray part of a call."""
        free = f"ANY & ~(ANY ({_any_of(self.syntax.markers)}) ANY)"
        if self.reasoning is Reasoning.POSSIBLE:
            return f"{free} & ~({_SPACE}* {_quoted(THINK)} ANY)"
        return free

    def _calls(self) -> str:
        syntax = self.syntax
        more = f"({_quoted(syntax.between)} call)*" if self.parallel else ""
        calls = (f"{_quoted(name + syntax.middle)} @tool_{n}" for n, name in enumerate(self.tools))
        if self.tool_choice == "auto" and self.calls_after_text:
            (trigger,) = syntax.triggers
            rests = tuple(opening.removeprefix(trigger) for opening in syntax.openings)
            opening = f"opening: text ({_any_of(rests)})\ntext[lazy]: FREE {_quoted(trigger)}"
        else:
            space = f"{_SPACE}*" if self.tool_choice == "auto" and not self.structured else ""
            opening = f"opening: OPENING\nOPENING: {space} ({_any_of(syntax.openings)})"
        return f"answer: opening call {more} {_quoted(syntax.closing)}\ncall: {' | '.join(calls)}\n{opening}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _any_of(texts: tuple[str, ...]) -> str:
    return " | ".join(map(_quoted, texts))
