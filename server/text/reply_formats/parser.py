"""Splits a streamed reply into reasoning, content and tool calls.

With `call_parser`, this does the jobs of vLLM's `reasoning_parser` and `tool_parser`, for every format. Its
result does not depend on where the reply's pieces happen to end.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from octavo.server.text.detokenizer import utf8_decoder
from octavo.server.text.reply_formats.call_parser import CallParser, ToolCallDelta
from octavo.server.text.reply_formats.patterns import tags
from octavo.server.text.reply_formats.reply_form import ReplyForm, Start

_WHITESPACE = b" \t\r\n"


@dataclass(slots=True)
class ParsedDelta:
    """What one piece of the reply adds to its content, its reasoning and its tool calls."""

    content: bytes = b""  # not yet decoded, since the search for stop strings comes next
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ReplyParser:
    """Parses one reply as it is generated. It is a state machine with a `_parse_*` method for each state:

        start -> reasoning -> after_reasoning -> answer -> content -> calls

    A reply may skip states. Each state consumes what it can from the buffer, and returns True if it has
    handed over to another, which then runs at once. It returns False to wait for more text.
    """

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        reply_format = form.format
        blocks = [reply_format.content, reply_format.preamble if form.tools else None]
        # With no tools to call, a preamble is more reasoning.
        asides = reply_format.preamble.starts if reply_format.preamble and not form.tools else ()
        self._content_starts = _encoded(start.lstrip() for block in blocks if block for start in block.starts)
        self._reasoning_starts = _encoded(form.reasoning_starts) + tuple(
            start for start in _encoded(map(str.lstrip, asides)) if start not in self._content_starts
        )
        self._reasoning_end = reply_format.reasoning.end.rstrip().encode()
        self._triggers = _encoded(form.triggers)
        self._content_ends = self._triggers if form.calls_may_follow_text else ()
        if not form.structured:
            ends = [reply_format.sign_off.strip(), *(block.end for block in blocks if block)]
            self._content_ends += _encoded(filter(None, ends))
        in_content = form.is_marked and form.tool_choice != "required"
        initial_states = {
            Start.TURN: self._parse_start,
            Start.REASONING: self._parse_reasoning,
            Start.ANSWER: self._parse_answer,
            Start.CONTENT: self._parse_content if in_content else self._parse_answer,
        }
        self._state: Callable[[ParsedDelta, bool], bool] = initial_states[form.start]
        self._buffer = b""
        self._utf8 = utf8_decoder()
        self._has_reasoning_text = False
        self._call_parser: CallParser | None = None
        self.content_start = 0  # the content is one run of the reply's bytes, which starts at this offset

    @property
    def reasoning(self) -> bool:
        """Whether the reply is now inside its reasoning block."""
        return self._state == self._parse_reasoning

    @property
    def is_between_characters(self) -> bool:
        """Whether the reasoning so far ends with a whole character."""
        return not self._utf8.getstate()[0]

    @property
    def calls(self) -> int:
        """How many tool calls have begun."""
        return self._call_parser.calls if self._call_parser else 0

    def push(self, piece: bytes, *, final: bool = False) -> ParsedDelta:
        """Parses the reply's next bytes. What may begin a marker is held back, unless they are `final`."""
        delta = ParsedDelta()
        self._buffer += piece
        while self._state(delta, final):
            pass
        return delta

    def _parse_start(self, delta: ParsedDelta, final: bool) -> bool:
        """Decides whether the reply opens with reasoning."""
        if self._skip_any(self._reasoning_starts):
            self._state = self._parse_reasoning
        elif not self._waits_for(self._reasoning_starts, final):
            self._state = self._parse_answer
        return self._state != self._parse_start

    def _parse_reasoning(self, delta: ParsedDelta, final: bool) -> bool:
        """Streams the reasoning up to its end marker, without the whitespace around it."""
        if not self._has_reasoning_text:
            self._consume_before_content(len(self._buffer) - len(self._buffer.lstrip(_WHITESPACE)))
        size, has_ended = self._scan_for([self._reasoning_end], final)
        self._has_reasoning_text |= size > 0
        delta.reasoning += self._utf8.decode(self._consume_before_content(size), final=has_ended or final)
        if has_ended:
            self._consume_before_content(self._buffer.index(self._reasoning_end) + len(self._reasoning_end))
            self._state = self._parse_start if self._form.is_marked else self._parse_after_reasoning
        return has_ended

    def _parse_after_reasoning(self, delta: ParsedDelta, final: bool) -> bool:
        """Drops the whitespace that ends the marker. A free answer also loses up to two newlines there."""
        padding = self._form.format.reasoning.end.encode().removeprefix(self._reasoning_end)
        if not self._form.structured and not padding.strip(b"\n"):
            padding = b"\n\n"
        if len(self._buffer) < len(padding) and padding.startswith(self._buffer) and not final:
            return False
        while not self._buffer.startswith(padding):
            padding = padding[:-1]
        self._consume_before_content(len(padding))
        self._state = self._parse_answer
        return True

    def _parse_answer(self, delta: ParsedDelta, final: bool) -> bool:
        """Decides whether what follows any reasoning starts with content or with a call."""
        if self._form.tool_choice == "required":
            self._state = self._parse_calls
        elif self._skip_any(self._content_starts):
            self._state = self._parse_content
        elif self._waits_for(self._content_starts, final):
            return False
        elif self._buffer_without_padding().startswith(self._triggers):
            self._state = self._parse_calls
        elif self._waits_for(self._triggers, final):
            return False
        else:
            self._state = self._parse_content
        return True

    def _parse_content(self, delta: ParsedDelta, final: bool) -> bool:
        """Streams the content, up to its end marker or a tool call's trigger."""
        if not self._content_ends:
            delta.content += self._consume(len(self._buffer))
            return False
        size, has_ended = self._scan_for(self._content_ends, final)
        delta.content += self._consume(size)
        if has_ended:
            self._state = self._parse_calls
        return has_ended

    def _parse_calls(self, delta: ParsedDelta, final: bool) -> bool:
        text = self._utf8.decode(self._consume(len(self._buffer)), final=final)
        if self._form.tools:
            self._call_parser = self._call_parser or CallParser(self._form)
            delta.calls += self._call_parser.push(text)
        return False

    def _skip_any(self, markers: Iterable[bytes]) -> bool:
        """Consumes whichever of the markers comes next, and says whether one did."""
        text = self._buffer_without_padding()
        for marker in markers:
            if text.startswith(marker):
                self._consume_before_content(len(self._buffer) - len(text) + len(marker))
                return True
        return False

    def _waits_for(self, markers: Iterable[bytes], final: bool) -> bool:
        """Says whether what comes next may be one of the markers, and so is not to be given out."""
        text = self._buffer_without_padding()
        return any(marker.startswith(text) for marker in markers) and (not final or _is_markup(text))

    def _scan_for(self, markers: Sequence[bytes], final: bool) -> tuple[int, bool]:
        """Returns how many bytes are sure to come before any of the markers, and whether one was found.

        Whitespace that leads up to a marker, or may yet do so, is not counted.
        """
        found_at = _find_first(markers, self._buffer)
        end = _find_partial(markers, self._buffer) if found_at is None else found_at
        if found_at is None and final and not _is_markup(self._buffer[end:]):
            return len(self._buffer), False
        return len(self._buffer[:end].rstrip(_WHITESPACE)), found_at is not None

    def _buffer_without_padding(self) -> bytes:
        """Skips the whitespace that may come before a marker."""
        return self._buffer.lstrip(_WHITESPACE) if self._form.allows_padding else self._buffer

    def _consume(self, size: int) -> bytes:
        consumed = self._buffer[:size]
        self._buffer = self._buffer[size:]
        return consumed

    def _consume_before_content(self, size: int) -> bytes:
        self.content_start += size
        return self._consume(size)


def _encoded(markers: Iterable[str]) -> tuple[bytes, ...]:
    return tuple(marker.encode() for marker in markers)


def _is_markup(cut_marker: bytes) -> bool:
    """Says whether the start of a marker, with which a reply ends, is too far along to be text."""
    return bool(tags(cut_marker.decode(errors="ignore")))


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
