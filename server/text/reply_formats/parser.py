"""Splits a reply into reasoning, content and tool calls as it arrives, wherever its pieces happen to end."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from octavo.server.text.detokenizer import utf8_decoder
from octavo.server.text.reply_formats.reply_form import AFTER_THINKING, END_THINK, THINK, Reasoning, ReplyForm
from octavo.server.text.stops import first_of, start_of_partial

_THINK, _END_THINK = THINK.encode(), END_THINK.encode()
_SPACE = b" \t\r\n"


@dataclass(slots=True)
class CallDelta:
    """What is new in one tool call. Only its first delta has an id and a name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Parts:
    content: bytes = b""  # not yet decoded, since stop strings come next
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """Each state takes what it can from the buffer, and returns whether the next state should go on.

    Once a call has begun, the form's grammar holds the reply to the syntax. So nothing here is malformed.
    """

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._triggers = form, form.trigger_bytes
        self._answer = self._head if form.tool_choice == "required" else self._content
        starts = {
            Reasoning.NEVER: self._answer,
            Reasoning.POSSIBLE: self._start,
            Reasoning.BEGUN: self._reasoning,
        }
        self._state: Callable[[Parts, bool], bool] = starts[form.reasoning]
        self._buffer, self._utf8 = b"", utf8_decoder()
        self._has_reasoned = False
        self._depth, self._in_string, self._escaped = 0, False, False  # within a call's arguments
        self.content_start = 0  # the content is one run of the reply's bytes, from here
        self.calls = 0

    @property
    def reasoning(self) -> bool:
        return self._state == self._reasoning

    def push(self, piece: bytes, *, final: bool = False) -> Parts:
        parts = Parts()
        self._buffer += piece
        while self._state(parts, final):
            pass
        return parts

    def _take(self, size: int) -> bytes:
        taken, self._buffer = self._buffer[:size], self._buffer[size:]
        return taken

    def _take_before_content(self, size: int) -> bytes:
        self.content_start += size
        return self._take(size)

    def _beginning(self) -> bytes:
        """Space may come before a tag or a call, but where a grammar allows some, it is content."""
        return self._buffer if self._form.structured else self._buffer.lstrip(_SPACE)

    def _before(self, markers: Sequence[bytes], final: bool) -> tuple[int, bool]:
        """How much surely comes before a marker and the space that leads to it, and whether one is there."""
        at = first_of(markers, self._buffer)
        if at is None and final:
            return len(self._buffer), False
        end = start_of_partial(markers, self._buffer) if at is None else at
        return len(self._buffer[:end].rstrip(_SPACE)), at is not None

    def _start(self, parts: Parts, final: bool) -> bool:
        start = self._beginning()
        if start.startswith(_THINK):
            self._take_before_content(self._buffer.index(_THINK) + len(_THINK))
            self._state = self._reasoning
        elif final or not _THINK.startswith(start):
            self._state = self._answer
        return self._state != self._start

    def _reasoning(self, parts: Parts, final: bool) -> bool:
        if not self._has_reasoned:
            self._take_before_content(len(self._buffer) - len(self._buffer.lstrip(_SPACE)))
        size, ended = self._before([_END_THINK], final)
        self._has_reasoned |= size > 0
        parts.reasoning += self._utf8.decode(self._take_before_content(size), final=ended or final)
        if ended:
            self._take_before_content(self._buffer.index(_END_THINK) + len(_END_THINK))
            self._state = self._gap
        return ended

    def _gap(self, parts: Parts, final: bool) -> bool:
        if self._buffer in (b"", b"\n") and not final:
            return False
        newlines = len(self._buffer) - len(self._buffer.lstrip(b"\n"))
        self._take_before_content(min(newlines, len(AFTER_THINKING)))
        self._state = self._answer
        return True

    def _content(self, parts: Parts, final: bool) -> bool:
        if self._triggers and self._form.calls_after_text:
            size, called = self._before(self._triggers, final)
            parts.content += self._take(size)
        else:
            start = self._beginning()
            called = start.startswith(self._triggers)
            undecided = not final and any(trigger.startswith(start) for trigger in self._triggers)
            if not called and not undecided:
                self._triggers = ()  # a call could only have come first
                parts.content += self._take(len(self._buffer))
        if called:
            self._state = self._head
        return called

    def _head(self, parts: Parts, final: bool) -> bool:
        head = self._form.call_head.search(self._buffer)
        if head:
            self._take(head.end())
            parts.calls.append(CallDelta(self.calls, "", f"call_{secrets.token_hex(12)}", head[1].decode()))
            self.calls += 1
            self._state = self._arguments
        return bool(head)

    def _arguments(self, parts: Parts, final: bool) -> bool:
        end = self._end_of_object()
        if text := self._utf8.decode(self._take(end or len(self._buffer)), final=final):
            parts.calls.append(CallDelta(self.calls - 1, text))
        if end:
            self._state = self._head
        return bool(end)

    def _end_of_object(self) -> int | None:
        for at, character in enumerate(self._buffer.decode("latin-1"), start=1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if character == "}" and self._depth == 0:
                    return at
        return None
