"""octavo complete"""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from octavo.server.cli.options import ClientKeyOption, ModelOption, UrlOption, with_settings
from octavo.server.errors import SettingsError
from octavo.server.settings import ModelSettings, ReplySettings

_USUAL_TOKENS = 256  # a model that continues a text seldom stops by itself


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
    from octavo.server.cli.chat.client import speaker_for, with_schema_read
    from octavo.server.cli.chat.printing import Printout, aside, decoded, piped

    text = piped("the prompt") if prompt == "-" else decoded(prompt, "the prompt")
    if prompt == "-" and not text:  # more likely a command that failed than a wish to start from nothing
        raise SettingsError('give a prompt, as in: octavo complete "Once upon a time", or pipe one in')
    reply = with_schema_read(reply)  # so that a fault shows before the model loads
    with speaker_for(model, url, api_key, engine, chats=False) as speaker:
        printout = Printout()
        limited = replace(reply, max_tokens=reply.max_tokens or _USUAL_TOKENS)
        try:
            printout.follow(speaker.reply(text or "", limited), sys.stdout)
        finally:
            if sys.stdout.isatty():
                printout.end_line(sys.stdout)
    if sys.stdout.isatty():
        aside(printout.speed())
    if printout.was_cut and not reply.max_tokens:
        aside(f"The text was cut short. --max-tokens is {_USUAL_TOKENS} by default.")
