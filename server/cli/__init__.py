"""The `octavo` command. A command imports what is heavy only when it runs, so that `--help` is quick."""

import io
import logging
import sys
from typing import Annotated

import typer

from octavo.model.errors import ModelError
from octavo.server.cli.commands.batch import batch
from octavo.server.cli.commands.bench import bench
from octavo.server.cli.commands.chat import chat
from octavo.server.cli.commands.complete import complete
from octavo.server.cli.commands.models import list_models, pull, rm, show
from octavo.server.cli.commands.quantize import quantize
from octavo.server.cli.commands.serve import serve
from octavo.server.errors import RequestError, SettingsError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["--help", "-h"],
        "max_content_width": 110,
        # Otherwise Typer imports pydantic to check the absent flag, and --help takes twice as long.
        "default_map": {"help": False},
    },
)
for command in (chat, serve, complete, batch, pull, list_models, show, rm, quantize, bench):
    app.command("list" if command is list_models else None)(command)


def _print_version(requested: bool) -> None:
    if requested:
        from octavo import __version__

        print(f"octavo {__version__}")
        raise typer.Exit


@app.callback()
def _octavo(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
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
    """Runs the command line. An error that the user can mend is printed as one line, with no traceback."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("octavo").setLevel(logging.INFO)
    # Piped output is UTF-8 in any locale, just as piped input must be.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    try:
        app(prog_name="octavo")
    except (ModelError, SettingsError, RequestError) as error:
        sys.exit(f"octavo: {error}")
    except OSError as error:  # such as a full disk behind standard output
        sys.stdout = io.StringIO()  # or Python would try the write again as it exits
        sys.exit(f"octavo: {error}")
    except MemoryError as error:
        sys.exit(f"octavo: out of memory: {error}")
