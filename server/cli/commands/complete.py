"""`octavo complete`: continues a text, with no chat template."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from octavo.server.cli.console import decode_utf8, print_note, read_piped_input
from octavo.server.cli.options import ClientKeyOption, ModelOption, UrlOption, with_settings
from octavo.server.errors import SettingsError
from octavo.server.settings import ModelSettings, ReplySettings

_DEFAULT_MAX_TOKENS = 256  # a model that continues a text seldom stops by itself


@with_settings
def complete(
    prompt: Annotated[
        str, typer.Argument(metavar="[PROMPT]", show_default=False, help="Default, or -: standard input.")
    ] = "-",
    model: ModelOption = None,
    url: UrlOption = None,
    api_key: ClientKeyOption = None,
    *,
    reply: ReplySettings,
    engine: ModelSettings,
) -> None:
    """Continue a text, and print only the continuation.

    \b
    Examples:
      octavo complete "The capital of France is" --max-tokens 8
      octavo complete -m openai-community/gpt2 < start.txt > rest.txt
      octavo complete "Once upon a time" --url http://127.0.0.1:8000
    """
    from octavo.server.cli.chat.client import open_client, with_schema_loaded
    from octavo.server.cli.chat.printing import ReplyPrinter

    text = read_piped_input("the prompt") if prompt == "-" else decode_utf8(prompt, "the prompt")
    # An empty pipe is more likely a command that failed than a wish to start from nothing.
    if prompt == "-" and not text:
        raise SettingsError('give a prompt, as in: octavo complete "Once upon a time", or pipe one in')
    reply = with_schema_loaded(reply)  # so that a bad schema is reported before the model loads
    with open_client(model, url, api_key, engine, for_chat=False) as client:
        printer = ReplyPrinter()
        settings = replace(reply, max_tokens=reply.max_tokens or _DEFAULT_MAX_TOKENS)
        try:
            printer.print_stream(client.reply(text or "", settings))
        finally:
            if sys.stdout.isatty():
                printer.end_line()
    if sys.stdout.isatty():
        print_note(printer.timing_summary())
    if printer.was_truncated and not reply.max_tokens:
        print_note(f"The text was cut short. --max-tokens is {_DEFAULT_MAX_TOKENS} by default.")
