"""Prints a reply as it comes. Standard output gets its text and nothing else."""

import os
import re
import sys
import time
from collections.abc import Generator
from contextlib import closing
from typing import TextIO

import typer

from octavo.server.cli.chat.client import Counts, Piece
from octavo.server.errors import SettingsError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """A model's text must not move the cursor, or set the title or the clipboard."""
    return _CONTROLS.sub(lambda control: "" if control[0] == "\r" else repr(control[0])[1:-1], text)


def decoded(given: str | bytes, what: str) -> str:
    """A string from the command line or the terminal may hide bytes that are not text."""
    try:
        return os.fsencode(given).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SettingsError(f"{what} is not UTF-8: byte {error.start:,} is invalid") from None


def piped(what: str) -> str | None:
    """All of standard input, unless that is a terminal."""
    if sys.stdin is None:
        return ""
    return None if sys.stdin.isatty() else decoded(sys.stdin.buffer.read(), what)


def aside(text: str, end: str = "\n") -> None:
    """What is not the reply: dim, on standard error."""
    typer.secho(harmless(text) + end, dim=True, nl=False, err=True)


class Printout:
    """Holds what has been printed so far, also after an error or Ctrl-C."""

    def __init__(self) -> None:
        self.text, self.was_cut = "", False
        self._counts: Counts | None = None
        self._sent = time.perf_counter()
        self._first: float | None = None
        self._latest, self._is_reasoning = 0.0, False

    def follow(self, pieces: Generator[Piece], out: TextIO) -> None:
        with closing(pieces):
            for piece in pieces:
                if piece.text or piece.reasoning or piece.finish_reason:
                    self._latest = time.perf_counter()
                    self._first = self._first or self._latest
                if piece.reasoning and sys.stderr.isatty():
                    self._is_reasoning = True
                    aside(piece.reasoning, end="")
                if piece.text:
                    self._end_reasoning()
                    self.text += piece.text
                    print(harmless(piece.text) if out.isatty() else piece.text, end="", file=out, flush=True)
                self.was_cut |= piece.finish_reason == "length"
                self._counts = piece.counts or self._counts

    def end_line(self, out: TextIO) -> None:
        self._end_reasoning()
        if self.text and not self.text.endswith("\n"):
            print(file=out, flush=True)

    def speed(self) -> str:
        if self._first is None:
            return ""
        wait = f"first after {self._first - self._sent:.2f} s"
        if self._counts is None:  # a reply that was stopped has none
            return f"{len(self.text):,} characters in {self._latest - self._sent:.2f} s, {wait}"
        prompt, cached, reply = self._counts
        # The first token is the prompt's work.
        rate = f" at {(reply - 1) / (self._latest - self._first):.0f}/s" if self._latest > self._first else ""
        return (
            f"{reply:,} token{'s' * (reply != 1)}{rate}, {wait}; prompt {prompt:,}, {cached:,} of them cached"
        )

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            aside("\n")
