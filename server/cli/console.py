"""Safe input and output for the commands: UTF-8 in, and no terminal control codes out."""

import os
import re
import sys

import typer

from octavo.server.errors import SettingsError

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Makes control characters visible, so that a model cannot move the cursor or set the title or clipboard.

    Tabs and newlines are kept, and carriage returns are dropped.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: "" if match[0] == "\r" else repr(match[0])[1:-1], text)


def print_note(text: str, end: str = "\n") -> None:
    """Prints what is not a command's result: dimmed, and on standard error."""
    typer.secho(escape_controls(text) + end, dim=True, nl=False, err=True)


def decode_utf8(value: str | bytes, description: str) -> str:
    """Returns the input as text, or raises a SettingsError that calls it by `description`.

    Even a string may hide bytes that are not text, if it is from the command line or the terminal.
    """
    try:
        return os.fsencode(value).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SettingsError(f"{description} is not UTF-8: byte {error.start:,} is invalid") from None


def read_piped_input(description: str) -> str | None:
    """Reads all of standard input, or returns None if that is a terminal."""
    if sys.stdin is None:
        return ""
    return None if sys.stdin.isatty() else decode_utf8(sys.stdin.buffer.read(), description)
