"""The `octavo` command. A command imports what is heavy only when it runs, so that `--help` is quick."""

import logging
import sys

import typer

from octavo.model.errors import ModelError
from octavo.server.cli.bench import bench
from octavo.server.cli.quantize import quantize
from octavo.server.cli.serve import serve
from octavo.server.errors import SettingsError

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(serve)
app.command()(quantize)
app.command()(bench)


@app.callback()
def _octavo() -> None:
    """An OpenAI-compatible LLM server that compiles the model for your CPU."""


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("octavo").setLevel(logging.INFO)
    try:
        app(prog_name="octavo")
    except (ModelError, SettingsError) as error:
        sys.exit(f"octavo: {error}")
    except MemoryError as error:
        sys.exit(f"octavo: out of memory: {error}")
