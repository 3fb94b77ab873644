"""octavo chat"""

import os
from dataclasses import replace
from typing import Annotated

import typer

from octavo.server.cli.options import MODEL_HELP, ClientKeyOption, UrlOption, with_settings
from octavo.server.errors import SettingsError
from octavo.server.settings import ModelSettings, ReplySettings

_USUAL_TEMPERATURE = 0.7  # at the API's default of 1, small models ramble
_PIPING = 'For one reply, try: echo "Hello" | octavo chat'


@with_settings
def chat(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", envvar="OCTAVO_MODEL", show_default=False, help=MODEL_HELP),
    ] = None,
    model_flag: Annotated[str | None, typer.Option("--model", "-m", help="The same as MODEL.")] = None,
    system: Annotated[str | None, typer.Option("--system", "-s", help="A system prompt.")] = None,
    url: UrlOption = None,
    api_key: ClientKeyOption = None,
    no_history: Annotated[
        bool, typer.Option("--no-history", envvar="OCTAVO_NO_HISTORY", help="Do not save what you type.")
    ] = False,
    *,
    reply: ReplySettings,
    engine: ModelSettings,
) -> None:
    """Talk to a model. If input is piped in, it is one message.

    \b
    Examples:
      octavo chat
      octavo chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Answer in French."
      octavo chat --url http://127.0.0.1:8000
      echo "Name three rivers." | octavo chat
    """
    from octavo.server.cli.chat.client import speaker_for, with_schema_read
    from octavo.server.cli.chat.conversation import Conversation
    from octavo.server.cli.chat.printing import decoded, piped

    if model and model != os.environ.get("OCTAVO_MODEL"):
        is_message = " " in model and not (url or "/" in model or os.path.lexists(model))
        if is_message or model_flag not in (None, model):
            raise SettingsError(f"give one model, and no message, as an argument. {_PIPING}")
    message = piped("the message")
    if message is not None and not message.strip():
        raise SettingsError(f"standard input is not a terminal, and holds no message. {_PIPING}")
    system = system and decoded(system, "--system")
    if reply.temperature is None:
        reply = replace(reply, temperature=_USUAL_TEMPERATURE)
    reply = with_schema_read(reply)  # so that a fault shows before the model loads
    with speaker_for(model_flag or model, url, api_key, engine, chats=True) as speaker:
        conversation = Conversation(speaker, reply, system)
        if message is not None:
            conversation.say(message.removesuffix("\n"))
            return
        from octavo.server.cli.chat.repl import converse

        converse(conversation, keeps_history=not no_history)
