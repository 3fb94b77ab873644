"""A chat's message history, and the slash commands that change it."""

import sys
from dataclasses import replace
from typing import Any, get_args

from octavo.server.cli.chat.attachments import file_names, image_part
from octavo.server.cli.chat.client import ChatClient, Messages
from octavo.server.cli.chat.printing import ReplyPrinter
from octavo.server.cli.console import print_note
from octavo.server.errors import SettingsError
from octavo.server.settings import ReplySettings

COMMANDS = {
    "/image": "/image FILE sends an image with the next message, and /image - takes it back.",
    "/retry": "Answer the last message again.",
    "/undo": "Forget the last message and its reply.",
    "/clear": "Start a new conversation.",
    "/model": "List the models. /model NAME goes on with another.",
    "/system": "Show the system prompt. /system TEXT sets it, and /system - removes it.",
    "/set": "Show the settings. /set top_p 0.9 sets one, and /set top_p leaves it to the model.",
    "/help": "Show this.",
    "/exit": "Leave, as Ctrl-D does.",
}
_KEYS_HELP = "Alt-Enter starts a new line, Up and Ctrl-R recall earlier ones, and Ctrl-C stops a reply."
# The settings that /set can change, each with its type. They are declared as `int | None` or `float | None`.
_NUMERIC_SETTINGS = {
    name: get_args(annotation)[0]
    for name, annotation in ReplySettings.__annotations__.items()
    if get_args(annotation)[0] in (int, float)
}


class Conversation:
    """Keeps the messages, the system prompt and the settings of one `octavo chat`, and prints its replies."""

    def __init__(self, client: ChatClient, settings: ReplySettings, system: str | None) -> None:
        self.client = client
        self._settings = settings
        self._system = system
        self._history: Messages = []  # the user's and the assistant's messages, alternating
        self.images: list[dict[str, Any]] = []  # the parts that go before the next message's text

    def send(self, text: str) -> None:
        """Sends the user's next message, and prints the reply."""
        content = [*self.images, {"type": "text", "text": text}] if self.images else text
        self.images = []  # even if they are refused, or so would every later message be
        self._answer([*self._history, {"role": "user", "content": content}])

    def run_command(self, command: str, argument: str) -> None:
        """Runs a slash command. /exit raises EOFError, as Ctrl-D does."""
        if argument and command not in ("/image", "/model", "/system", "/set"):
            raise SettingsError(f"{command} takes nothing after it")
        match command:
            case "/retry" | "/undo" if not self._history:
                print_note("There is no message yet.")
            case "/retry":
                self._answer(self._history[:-1])
            case "/undo":
                del self._history[-2:]
                print_note("The last message and its reply are forgotten.")
            case "/clear":
                self._history = []
                self.images = []
                print_note("This is a new conversation.")
            case "/image":
                self._attach(argument)
            case "/model" if argument:
                self.client.switch(argument)
                print_note(f"Talking to {self.client.model_name}, with the conversation so far.")
            case "/model":
                names = [f"  {name}" for name in self.client.model_names()]
                print_note("\n".join([f"Talking to {self.client.model_name}. /model NAME takes:", *names]))
            case "/system":
                if argument:
                    self._system = None if argument == "-" else argument
                print_note(f"System prompt: {self._system}" if self._system else "There is no system prompt.")
            case "/set":
                self._set(*argument.split(maxsplit=1))
            case "/help":
                lines = [f"{name:<8} {meaning}" for name, meaning in COMMANDS.items()]
                print_note("\n".join([*lines, _KEYS_HELP]))
            case "/exit" | "/quit" | "/bye":
                raise EOFError
            case _:
                raise SettingsError(f"{command} is no command; try /help, or put a space first to send it")

    def _answer(self, messages: Messages) -> None:
        """Prints the reply to these messages, and makes them and the reply the history.

        A reply that was stopped is kept as far as it went. If none came, the history stays as it was.
        """
        system = [{"role": "system", "content": self._system}] if self._system else []
        printer = ReplyPrinter()
        is_complete = False
        try:
            printer.print_stream(self.client.reply([*system, *messages], self._settings))
            is_complete = True
        finally:
            printer.end_line()
            if is_complete or printer.text:
                self._history = [*messages, {"role": "assistant", "content": printer.text}]
                if sys.stdout.isatty():
                    print_note(printer.timing_summary())
        if printer.was_truncated:
            print_note("The reply was cut short, by max_tokens or by the end of the context.")

    def _attach(self, argument: str) -> None:
        if argument:
            self.images = [] if argument == "-" else [*self.images, *map(image_part, file_names(argument))]
        count = {0: "no image", 1: "1 image"}.get(len(self.images), f"{len(self.images)} images")
        print_note(f"The next message will have {count}.")

    def _set(self, name: str = "", value: str = "") -> None:
        """Runs /set, which lists the settings. It first changes any named one, or with no value resets it."""
        if name := name.lstrip("-").replace("-", "_"):
            if name not in _NUMERIC_SETTINGS:
                raise SettingsError(f"/set takes one of {', '.join(_NUMERIC_SETTINGS)}")
            number_type = _NUMERIC_SETTINGS[name]
            try:
                change: dict[str, Any] = {name: number_type(value) if value else None}
            except ValueError:
                expected = "a whole number" if number_type is int else "a number"
                raise SettingsError(f"{name} takes {expected}") from None
            self._settings = replace(self._settings, **change)
        values = {name: getattr(self._settings, name) for name in _NUMERIC_SETTINGS}
        print_note(
            ", ".join(f"{name} {'default' if value is None else value}" for name, value in values.items())
        )
