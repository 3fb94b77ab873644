"""The prompt of `octavo chat`: line editing, history, and what Ctrl-C does."""

import os
import re
import sys
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from octavo.server.cli.chat import terminal
from octavo.server.cli.chat.conversation import COMMANDS, Conversation
from octavo.server.cli.chat.printing import aside, decoded
from octavo.server.errors import RequestError, SettingsError

_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*?))?\s*", re.DOTALL)  # so a path or a // comment is a message


@terminal.restored()
def converse(conversation: Conversation, *, keeps_history: bool) -> None:
    session = _session(_saved_history() if keeps_history else InMemoryHistory())
    aside(f"Talking to {conversation.speaker.name}. /help lists the commands, and Ctrl-D leaves.")
    while True:
        try:
            aside("")
            line = _read(session)
            terminal.hold_keys()
            _take(conversation, line)
        except EOFError:
            return
        except KeyboardInterrupt:
            aside("Stopped.")
        except (RequestError, SettingsError) as error:
            is_full = "maximum context length" in str(error)
            aside(f"Error: {error}{' /clear starts anew, and Up recalls your message.' * is_full}")


def _read(session: PromptSession[str]) -> str:
    while True:
        try:
            if (line := session.prompt()).strip():
                return line
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                aside("Ctrl-D or /exit leaves.")


def _take(conversation: Conversation, line: str) -> None:
    line = decoded(line, "the message")
    if command := _COMMAND.fullmatch(line):
        conversation.obey(command[1], command[2] or "")
    else:
        conversation.say(line)


def _session(history: History) -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    return PromptSession(
        [("bold", "> ")],
        history=history,
        key_bindings=keys,
        prompt_continuation="  ",
        completer=WordCompleter(list(COMMANDS), sentence=True),
        complete_while_typing=False,
        enable_suspend=True,
        reserve_space_for_menu=0,
        output=create_output(sys.stderr),
    )


def _saved_history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "octavo", "history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        aside(f"What you type will not be saved: {error}")
        return InMemoryHistory()
    return FileHistory(path)
