"""A chat's turns, and the commands that change them."""

import sys
from dataclasses import asdict, replace
from typing import Any, get_args

from octavo.server.cli.chat.client import ChatClient, Messages
from octavo.server.cli.chat.printing import Printout, aside
from octavo.server.errors import SettingsError
from octavo.server.settings import ReplySettings

COMMANDS = {
    "/retry": "Answer the last message again.",
    "/undo": "Forget the last message and its reply.",
    "/clear": "Start a new conversation.",
    "/system": "Show the system prompt. /system TEXT sets it, and /system - removes it.",
    "/set": "Show the settings. /set top_p 0.9 sets one, and /set top_p leaves it to the model.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does.",
}
_KEYS = "Alt-Enter starts a new line, Up and Ctrl-R recall earlier ones, and Ctrl-C stops a reply."
_NUMBERS = {name: get_args(kind)[0] for name, kind in ReplySettings.__annotations__.items()}
_NUMBERS = {name: kind for name, kind in _NUMBERS.items() if kind in (int, float)}


class Conversation:
    def __init__(self, speaker: ChatClient, settings: ReplySettings, system: str | None) -> None:
        self.speaker, self._settings, self._system = speaker, settings, system
        self._turns: Messages = []  # the user's and the assistant's, by turns

    def say(self, text: str) -> None:
        self._answer([*self._turns, {"role": "user", "content": text}])

    def obey(self, command: str, argument: str) -> None:
        """Raises EOFError to leave."""
        if argument and command not in ("/system", "/set"):
            raise SettingsError(f"{command} takes nothing after it")
        match command:
            case "/retry" | "/undo" if not self._turns:
                aside("There is no message yet.")
            case "/retry":
                self._answer(self._turns[:-1])
            case "/undo":
                del self._turns[-2:]
                aside("The last message and its reply are forgotten.")
            case "/clear":
                self._turns = []
                aside("This is a new conversation.")
            case "/system":
                self._system = None if argument == "-" else argument or self._system
                aside(f"System prompt: {self._system}" if self._system else "There is no system prompt.")
            case "/set":
                self._set(*argument.split(maxsplit=1))
            case "/help":
                aside("\n".join([*(f"{name:<8} {meaning}" for name, meaning in COMMANDS.items()), _KEYS]))
            case "/exit" | "/quit" | "/bye":
                raise EOFError
            case _:
                raise SettingsError(f"{command} is no command; try /help, or put a space first to send it")

    def _answer(self, turns: Messages) -> None:
        """A reply that was stopped counts as far as it went. Turns that got none are not kept."""
        system = [{"role": "system", "content": self._system}] if self._system else []
        printout, is_answered = Printout(), False
        try:
            printout.follow(self.speaker.reply([*system, *turns], self._settings), sys.stdout)
            is_answered = True
        finally:
            printout.end_line(sys.stdout)
            if is_answered or printout.text:
                self._turns = [*turns, {"role": "assistant", "content": printout.text}]
                if sys.stdout.isatty():
                    aside(printout.speed())
        if printout.was_cut:
            aside("The reply was cut short, by max_tokens or by the end of the context.")

    def _set(self, name: str = "", value: str = "") -> None:
        if name := name.lstrip("-").replace("-", "_"):
            if name not in _NUMBERS:
                raise SettingsError(f"/set takes one of {', '.join(_NUMBERS)}")
            try:
                change: dict[str, Any] = {name: _NUMBERS[name](value) if value else None}
            except ValueError:
                raise SettingsError(f"{name} takes a {'whole ' * (_NUMBERS[name] is int)}number") from None
            self._settings = replace(self._settings, **change)
        values = asdict(self._settings)
        aside(", ".join(f"{name} {'default' if values[name] is None else values[name]}" for name in _NUMBERS))
