"""`octavo chat`: talks to a model in the terminal."""

import os
from dataclasses import replace
from typing import Annotated

import typer

from octavo.server.cli.console import decode_utf8, read_piped_input
from octavo.server.cli.options import MODEL_HELP, ClientKeyOption, ModelFlag, UrlOption, with_settings
from octavo.server.errors import SettingsError
from octavo.server.settings import ModelSettings, ReplySettings

_DEFAULT_TEMPERATURE = 0.7  # at the API's default of 1, small models ramble
_PIPE_HINT = 'For one reply, try: echo "Hello" | octavo chat'


@with_settings
def chat(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", envvar="OCTAVO_MODEL", show_default=False, help=MODEL_HELP),
    ] = None,
    model_flag: ModelFlag = None,
    system: Annotated[str | None, typer.Option("--system", "-s", help="A system prompt.")] = None,
    image: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="FILE", help="An image to send with the first message. Repeatable."),
    ] = None,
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
      octavo chat HuggingFaceTB/SmolVLM-256M-Instruct --image photo.jpg
      echo "Name three rivers." | octavo chat
    """
    from octavo.server.cli.chat.attachments import image_part
    from octavo.server.cli.chat.client import open_client, with_schema_loaded
    from octavo.server.cli.chat.conversation import Conversation

    if model and model != os.environ.get("OCTAVO_MODEL"):
        looks_like_message = " " in model and not (url or "/" in model or os.path.lexists(model))
        if looks_like_message or model_flag not in (None, model):
            raise SettingsError(f"give one model, and no message, as an argument. {_PIPE_HINT}")
    message = read_piped_input("the message")
    if message is not None and not message.strip():
        raise SettingsError(f"standard input is not a terminal, and holds no message. {_PIPE_HINT}")
    system = system and decode_utf8(system, "--system")
    if reply.temperature is None:
        reply = replace(reply, temperature=_DEFAULT_TEMPERATURE)
    reply = with_schema_loaded(reply)  # so that a bad schema is reported before the model loads
    images = [image_part(name) for name in image or ()]
    with open_client(model_flag or model, url, api_key, engine, for_chat=True) as client:
        conversation = Conversation(client, reply, system)
        conversation.images = images
        if message is not None:
            conversation.send(message.removesuffix("\n"))
            return
        from octavo.server.cli.chat.repl import run_repl

        run_repl(conversation, saves_history=not no_history)
