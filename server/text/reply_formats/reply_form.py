"""What one reply may consist of, and the grammar that enforces it: reasoning, then content or tool calls."""

import json
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Literal

from octavo.server.text.reply_formats.tool_syntax import HERMES, ToolSyntax

THINK = "<think>"
END_THINK = "</think>"
AFTER_THINK = "\n\n"  # between the reasoning and the answer
# The name of the grammar for structured content with no reasoning before it. A user's regex may well match
# `<think>`, so the engine must rule this grammar out once the parser has seen that tag.
CONTENT_WITHOUT_REASONING = "content at once"
_WHITESPACE = r"/[ \t\r\n]/"


class Reasoning(Enum):
    """Whether a reply has a reasoning block."""

    NEVER = auto()
    POSSIBLE = auto()  # it has one if it starts with `<think>`
    BEGUN = auto()  # the prompt ends with `<think>`, so the reply starts inside the block


@dataclass(frozen=True)
class ReplyForm:
    """The parts that one request's reply may have. The grammar and `ReplyParser` both follow from it.

    The default is plain text, all of which is content.
    """

    reasoning: Reasoning = Reasoning.NEVER
    structured: bool = False  # for structured output, the content must match the rule named "content"
    tools: tuple[str, ...] = ()  # their names; the arguments of tool n must match the rule named "tool_n"
    tool_choice: Literal["none", "auto", "required"] = "auto"
    parallel: bool = True  # whether there may be several tool calls
    syntax: ToolSyntax = HERMES

    @property
    def constrained(self) -> bool:
        """Whether the reply needs a grammar."""
        return self.structured or bool(self.tools)

    @property
    def calls_may_follow_text(self) -> bool:
        return self.syntax.may_follow_text and not self.structured

    @property
    def triggers(self) -> tuple[str, ...]:
        """The strings that start a tool call, and so are never content."""
        syntax = self.syntax
        if not self.tools or (self.structured and self.tool_choice == "none"):
            return ()
        if self.calls_may_follow_text:
            return syntax.triggers
        # An answer in JSON may begin as a call does, so it takes a tool's name to tell them apart.
        after_name = syntax.before_arguments if self.structured else syntax.before_arguments[:1]
        headers = (opening + name + after_name for opening in syntax.openings for name in self.tools)
        return (*headers, *syntax.triggers)

    @cached_property
    def trigger_bytes(self) -> tuple[bytes, ...]:
        return tuple(trigger.encode() for trigger in self.triggers)

    @cached_property
    def call_header(self) -> re.Pattern[bytes]:
        """A regex that matches a tool call up to its arguments, and captures the tool's name."""
        syntax = self.syntax
        starts = "|".join(map(re.escape, (*syntax.openings, syntax.separator)))
        names = "|".join(map(re.escape, self.tools))
        return re.compile(f"(?:{starts})({names}){re.escape(syntax.before_arguments)}".encode())

    def grammars(self) -> dict[str, str]:
        """Writes the reply's grammars in llguidance's Lark, by name. A reply must match one of them.

        There is one for each kind of answer that may follow the reasoning: structured "content", free "text"
        or tool "calls". In this Lark, `@name` is another grammar, `&` is intersection and `~` is negation.
        """
        grammars = {}
        answers = {}
        if self.tool_choice != "required":
            if self.structured:
                answers["content"] = "answer: @content"
                if self.reasoning is Reasoning.POSSIBLE:
                    grammars[CONTENT_WITHOUT_REASONING] = "start: @content"
            else:
                starts_a_call = f"{_WHITESPACE}* ({_any_of(self.triggers)}) ANY"
                answers["text"] = f"answer: TEXT\nTEXT: FREE & ~({starts_a_call})"
        if self.tools and self.tool_choice != "none":
            answers["calls"] = self._tool_call_rules()
        terminals = f"FREE: {self._free_text()}\nANY: /(?s:.*)/"
        for name, rules in answers.items():
            grammars[name] = f"{self._start_rules(name)}\n{rules}\n{terminals}"
        return grammars

    def _start_rules(self, answer_name: str) -> str:
        """Writes the rules for any reasoning, and then an answer."""
        rest = f"ANY {_quoted(END_THINK)}\nthought: thinking {_quoted(AFTER_THINK)}"
        match self.reasoning:
            case Reasoning.BEGUN:
                return f"start: thought answer\nthinking[lazy]: {rest}"
            case Reasoning.POSSIBLE:
                # Structured content with no reasoning has a grammar of its own.
                thought = "thought" if answer_name == "content" else "thought?"
                return f"start: {thought} answer\nthinking[lazy]: {_quoted(THINK)} {rest}"
        return "start: answer"

    def _free_text(self) -> str:
        """Writes the terminal for text that does not open a reasoning block, and has no tool-call marker."""
        without_markers = f"ANY & ~(ANY ({_any_of(self.syntax.markers)}) ANY)"
        if self.reasoning is Reasoning.POSSIBLE:
            return f"{without_markers} & ~({_WHITESPACE}* {_quoted(THINK)} ANY)"
        return without_markers

    def _tool_call_rules(self) -> str:
        """Writes the rules for an answer of tool calls, with any text that may come before them."""
        syntax = self.syntax
        more_calls = f"({_quoted(syntax.separator)} call)*" if self.parallel else ""
        any_call = " | ".join(
            f"{_quoted(name + syntax.before_arguments)} @tool_{number}"
            for number, name in enumerate(self.tools)
        )
        if self.tool_choice == "auto" and self.calls_may_follow_text:
            (trigger,) = syntax.triggers
            after_trigger = tuple(opening.removeprefix(trigger) for opening in syntax.openings)
            opening = f"opening: text ({_any_of(after_trigger)})\ntext[lazy]: FREE {_quoted(trigger)}"
        else:
            padding = f"{_WHITESPACE}*" if self.tool_choice == "auto" and not self.structured else ""
            opening = f"opening: OPENING\nOPENING: {padding} ({_any_of(syntax.openings)})"
        return f"answer: opening call {more_calls} {_quoted(syntax.closing)}\ncall: {any_call}\n{opening}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _any_of(texts: tuple[str, ...]) -> str:
    return " | ".join(map(_quoted, texts))
