"""Reasoning parsing and tool-call parsing: splits a streamed reply into reasoning, content and tool calls.

This one parser does the jobs of vLLM's `reasoning_parser` and `tool_parser`, for every `ToolSyntax`. Its
result does not depend on where the reply's pieces happen to end.
"""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from octavo.server.text.detokenizer import utf8_decoder
from octavo.server.text.reply_formats.reply_form import AFTER_THINK, END_THINK, THINK, Reasoning, ReplyForm

_THINK = THINK.encode()
_END_THINK = END_THINK.encode()
_WHITESPACE = b" \t\r\n"


@dataclass(slots=True)
class ToolCallDelta:
    """What is new in one tool call. Only its first delta has an id and a name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class ParsedDelta:
    """What one piece of the reply adds to its content, its reasoning and its tool calls."""

    content: bytes = b""  # not yet decoded, since the search for stop strings comes next
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ReplyParser:
    """Parses one reply as it is generated. It is a state machine with a `_parse_*` method for each state:

        start -> reasoning -> after_reasoning -> content -> tool_call_header <-> tool_call_arguments

    A reply may skip states. Each state consumes what it can from the buffer, and returns True if it has
    handed over to another, which then runs at once. It returns False to wait for more text.

    Once a tool call has begun, the grammar holds the reply to the syntax, so no call here is malformed.
    """

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._triggers = form.trigger_bytes
        # The answer is all that follows any reasoning.
        must_call = form.tool_choice == "required"
        self._answer_state = self._parse_tool_call_header if must_call else self._parse_content
        initial_states = {
            Reasoning.NEVER: self._answer_state,
            Reasoning.POSSIBLE: self._parse_start,
            Reasoning.BEGUN: self._parse_reasoning,
        }
        self._state: Callable[[ParsedDelta, bool], bool] = initial_states[form.reasoning]
        self._buffer = b""
        self._utf8 = utf8_decoder()
        self._has_reasoning_text = False
        # These three track the JSON of a call's arguments.
        self._brace_depth = 0
        self._in_string = False
        self._after_backslash = False
        self.content_start = 0  # the content is one run of the reply's bytes, which starts at this offset
        self.calls = 0  # how many tool calls have begun

    @property
    def reasoning(self) -> bool:
        """Whether the reply is now inside its reasoning block."""
        return self._state == self._parse_reasoning

    def push(self, piece: bytes, *, final: bool = False) -> ParsedDelta:
        """Parses the reply's next bytes. What may begin a marker is held back, unless they are `final`."""
        delta = ParsedDelta()
        self._buffer += piece
        while self._state(delta, final):
            pass
        return delta

    def _parse_start(self, delta: ParsedDelta, final: bool) -> bool:
        """Decides whether the reply opens with `<think>`."""
        text = self._buffer_without_padding()
        if text.startswith(_THINK):
            self._consume_before_content(self._buffer.index(_THINK) + len(_THINK))
            self._state = self._parse_reasoning
        elif final or not _THINK.startswith(text):
            self._state = self._answer_state
        return self._state != self._parse_start

    def _parse_reasoning(self, delta: ParsedDelta, final: bool) -> bool:
        """Streams the reasoning up to `</think>`, without the whitespace around it."""
        if not self._has_reasoning_text:
            self._consume_before_content(len(self._buffer) - len(self._buffer.lstrip(_WHITESPACE)))
        size, has_ended = self._scan_for([_END_THINK], final)
        self._has_reasoning_text |= size > 0
        delta.reasoning += self._utf8.decode(self._consume_before_content(size), final=has_ended or final)
        if has_ended:
            self._consume_before_content(self._buffer.index(_END_THINK) + len(_END_THINK))
            self._state = self._parse_after_reasoning
        return has_ended

    def _parse_after_reasoning(self, delta: ParsedDelta, final: bool) -> bool:
        """Drops up to two newlines after `</think>`."""
        if self._buffer in (b"", b"\n") and not final:
            return False
        newlines = len(self._buffer) - len(self._buffer.lstrip(b"\n"))
        self._consume_before_content(min(newlines, len(AFTER_THINK)))
        self._state = self._answer_state
        return True

    def _parse_content(self, delta: ParsedDelta, final: bool) -> bool:
        """Streams the content, until a trigger starts a tool call."""
        if self._triggers and self._form.calls_may_follow_text:
            size, is_triggered = self._scan_for(self._triggers, final)
            delta.content += self._consume(size)
        else:
            text = self._buffer_without_padding()
            is_triggered = text.startswith(self._triggers)
            may_yet_trigger = not final and any(trigger.startswith(text) for trigger in self._triggers)
            if not is_triggered and not may_yet_trigger:
                self._triggers = ()  # a call could only have come first
                delta.content += self._consume(len(self._buffer))
        if is_triggered:
            self._state = self._parse_tool_call_header
        return is_triggered

    def _parse_tool_call_header(self, delta: ParsedDelta, final: bool) -> bool:
        """Waits for all of a tool call up to its arguments, and then announces the call's id and name."""
        header = self._form.call_header.search(self._buffer)
        if header is None:
            return False
        self._consume(header.end())
        delta.calls.append(
            ToolCallDelta(self.calls, id=f"call_{secrets.token_hex(12)}", name=header[1].decode())
        )
        self.calls += 1
        self._state = self._parse_tool_call_arguments
        return True

    def _parse_tool_call_arguments(self, delta: ParsedDelta, final: bool) -> bool:
        """Streams a tool call's arguments, up to the end of their JSON object."""
        end = self._find_end_of_arguments()
        size = len(self._buffer) if end is None else end
        if arguments := self._utf8.decode(self._consume(size), final=final):
            delta.calls.append(ToolCallDelta(self.calls - 1, arguments))
        if end is None:
            return False
        self._state = self._parse_tool_call_header
        return True

    def _find_end_of_arguments(self) -> int | None:
        """Returns the offset after the brace that closes the arguments, if it is in the buffer.

        It goes on from the last call's state, so the caller must consume all the bytes that it has scanned.
        """
        for end, character in enumerate(self._buffer.decode("latin-1"), start=1):
            if self._after_backslash:
                self._after_backslash = False
            elif self._in_string:
                self._after_backslash = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character == "{":
                self._brace_depth += 1
            elif character == "}":
                self._brace_depth -= 1
                if self._brace_depth == 0:
                    return end
        return None

    def _scan_for(self, markers: Sequence[bytes], final: bool) -> tuple[int, bool]:
        """Returns how many bytes are sure to come before any of the markers, and whether one was found.

        Whitespace that leads up to a marker, or may yet do so, is not counted.
        """
        found_at = _find_first(markers, self._buffer)
        if found_at is None and final:
            return len(self._buffer), False
        end = _find_partial(markers, self._buffer) if found_at is None else found_at
        return len(self._buffer[:end].rstrip(_WHITESPACE)), found_at is not None

    def _buffer_without_padding(self) -> bytes:
        """Skips the whitespace that may come before a tag or a call. In structured output it is content."""
        return self._buffer if self._form.structured else self._buffer.lstrip(_WHITESPACE)

    def _consume(self, size: int) -> bytes:
        consumed = self._buffer[:size]
        self._buffer = self._buffer[size:]
        return consumed

    def _consume_before_content(self, size: int) -> bytes:
        self.content_start += size
        return self._consume(size)


def _find_first(markers: Iterable[bytes], text: bytes) -> int | None:
    """Returns where the earliest of the markers starts in the text, if any does."""
    return min((start for marker in markers if (start := text.find(marker)) >= 0), default=None)


def _find_partial(markers: Iterable[bytes], text: bytes) -> int:
    """Returns where the longest suffix that could grow into a marker starts, or else the text's length."""
    earliest = len(text)
    for marker in markers:
        start = max(0, len(text) - len(marker) + 1)
        while (start := text.find(marker[0], start, earliest)) >= 0:
            if marker.startswith(text[start:]):
                earliest = start
            start += 1
    return earliest
