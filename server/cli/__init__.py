"""The `octavo` command. A command imports what is heavy only when it runs, so that `--help` is quick."""

import logging
import sys
from typing import Annotated

import typer

from octavo.model.errors import ModelError
from octavo.server.cli.bench import bench
from octavo.server.cli.chat import chat
from octavo.server.cli.complete import complete
from octavo.server.cli.models import list_models, pull, rm, show
from octavo.server.cli.quantize import quantize
from octavo.server.cli.serve import serve
from octavo.server.errors import RequestError, SettingsError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 110},
)
for command in (chat, serve, complete, pull, list_models, show, rm, quantize, bench):
    app.command("list" if command is list_models else None)(command)


def _version(asked: bool) -> None:
    if asked:
        from octavo import __version__

        print(f"octavo {__version__}")
        raise typer.Exit


@app.callback()
def _octavo(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """An OpenAI-compatible LLM server that compiles the model for your CPU.

    \b
    Examples:
      octavo chat                                    talk to a small model
      octavo serve                                   serve it at http://127.0.0.1:8000
      octavo complete "Once upon a time" --seed 1    continue a text
      octavo serve --help                            see a command's flags
    """


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("octavo").setLevel(logging.INFO)
    try:
        app(prog_name="octavo")
    except (ModelError, SettingsError, RequestError) as error:
        sys.exit(f"octavo: {error}")
    except MemoryError as error:
        sys.exit(f"octavo: out of memory: {error}")
