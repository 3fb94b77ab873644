"""Prints a streamed reply. Standard output gets its text and nothing else."""

import sys
import time
from collections.abc import Generator
from contextlib import closing

from octavo.server.cli.chat.client import ReplyDelta, TokenUsage
from octavo.server.cli.console import escape_controls, print_note


class ReplyPrinter:
    """Prints one reply, and times it. `text` holds what has been printed, also after an error or Ctrl-C."""

    def __init__(self) -> None:
        self.text = ""
        self.was_truncated = False
        self._usage: TokenUsage | None = None
        self._start_time = time.perf_counter()
        self._first_token_time: float | None = None
        self._last_token_time = 0.0
        self._in_reasoning = False

    def print_stream(self, deltas: Generator[ReplyDelta]) -> None:
        """Prints the reply as it comes. Its reasoning goes to standard error, if that is a terminal."""
        with closing(deltas):
            for delta in deltas:
                if delta.text or delta.reasoning or delta.finish_reason:
                    self._last_token_time = time.perf_counter()
                    self._first_token_time = self._first_token_time or self._last_token_time
                if delta.reasoning and sys.stderr.isatty():
                    self._in_reasoning = True
                    print_note(delta.reasoning, end="")
                if delta.text:
                    self._end_reasoning()
                    self.text += delta.text
                    text = escape_controls(delta.text) if sys.stdout.isatty() else delta.text
                    print(text, end="", flush=True)
                self.was_truncated |= delta.finish_reason == "length"
                self._usage = delta.usage or self._usage

    def end_line(self) -> None:
        """Prints a newline if the reply has stopped in the middle of a line."""
        self._end_reasoning()
        if self.text and not self.text.endswith("\n"):
            print(flush=True)

    def timing_summary(self) -> str:
        """Returns a line with the reply's length, its tokens per second and its time to first token."""
        if self._first_token_time is None:
            return ""
        first_token = f"first after {self._first_token_time - self._start_time:.2f} s"
        usage = self._usage
        if usage is None:  # a reply that was stopped has none
            seconds = self._last_token_time - self._start_time
            return f"{len(self.text):,} characters in {seconds:.2f} s, {first_token}"
        tokens = "1 token" if usage.completion_tokens == 1 else f"{usage.completion_tokens:,} tokens"
        decode_seconds = self._last_token_time - self._first_token_time
        # The first token comes from the prefill, so it is left out of the rate.
        rate = f" at {(usage.completion_tokens - 1) / decode_seconds:.0f}/s" if decode_seconds > 0 else ""
        prompt = f"prompt {usage.prompt_tokens:,}, {usage.cached_tokens:,} of them cached"
        return f"{tokens}{rate}, {first_token}; {prompt}"

    def _end_reasoning(self) -> None:
        if self._in_reasoning:
            self._in_reasoning = False
            print_note("\n")
