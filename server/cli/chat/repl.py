"""The interactive loop (REPL) of `octavo chat`: line editing, input history, and what Ctrl-C does."""

import os
import re
import sys
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from octavo.model.errors import ModelError
from octavo.server.cli.chat import terminal
from octavo.server.cli.chat.conversation import COMMANDS, Conversation
from octavo.server.cli.console import decode_utf8, print_note
from octavo.server.errors import RequestError, SettingsError

# A command is a slash and letters alone, so a line that starts with a path or a // comment is a message.
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*?))?\s*", re.DOTALL)


@terminal.restoring_mode()
def run_repl(conversation: Conversation, *, saves_history: bool) -> None:
    """Reads and answers lines until Ctrl-D or /exit. Ctrl-C or an error ends only the current reply."""
    session = _make_session(_open_history_file() if saves_history else InMemoryHistory())
    print_note(f"Talking to {conversation.client.model_name}. /help lists the commands, and Ctrl-D leaves.")
    while True:
        try:
            print_note("")
            line = _read_line(session)
            terminal.defer_input()
            _handle_line(conversation, line)
        except EOFError:
            return
        except KeyboardInterrupt:
            print_note("Stopped.")
        except (ModelError, RequestError, SettingsError) as error:
            message = f"Error: {error}"
            if "maximum context length" in message:
                message += " /clear starts anew, and Up recalls your message."
            print_note(message)


def _read_line(session: PromptSession[str]) -> str:
    """Prompts until the user enters a line that is not blank. Ctrl-C discards what has been typed."""
    while True:
        try:
            if (line := session.prompt()).strip():
                return line
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                print_note("Ctrl-D or /exit leaves.")


def _handle_line(conversation: Conversation, line: str) -> None:
    line = decode_utf8(line, "the message")
    if command := _COMMAND.fullmatch(line):
        conversation.run_command(command[1], command[2] or "")
    else:
        conversation.send(line)


def _make_session(history: History) -> PromptSession[str]:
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


def _open_history_file() -> History:
    """Opens the input history, which only the user may read, or falls back to one in memory."""
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "octavo", "history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        print_note(f"What you type will not be saved: {error}")
        return InMemoryHistory()
    return FileHistory(path)
