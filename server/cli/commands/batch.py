"""`octavo batch`: answers a file of requests in OpenAI's batch format."""

import logging
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from octavo.server.cli.config_file import ConfigFile
from octavo.server.cli.console import print_note
from octavo.server.cli.options import MODEL_HELP, chosen_models, with_settings
from octavo.server.errors import SettingsError
from octavo.server.settings import EngineSettings, ModelSpec, NameSettings, RegistrySettings

if TYPE_CHECKING:
    from octavo.server.batch.lines import Line
    from octavo.server.batch.results import ResultFile


@with_settings
def batch(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="The requests, one in each line.")],
    out: Annotated[
        Path, typer.Argument(metavar="OUT.jsonl", help="The results. A rerun adds what it lacks.")
    ],
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model", "-m", envvar="OCTAVO_MODEL", metavar="MODEL", help=f"{MODEL_HELP} Repeatable."
        ),
    ] = None,
    *,
    config: ConfigFile,
    names: NameSettings,
    engine: EngineSettings,
    registry: RegistrySettings,
) -> None:
    """Answer a file of requests in OpenAI's batch format. After a kill, run it again to go on.

    \b
    Examples:
      octavo batch in.jsonl out.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
      octavo batch in.jsonl out.jsonl --config octavo.toml
    """
    from octavo.server.batch.identity import models_digest
    from octavo.server.batch.lines import read_lines
    from octavo.server.batch.results import open_results
    from octavo.server.runtime.registry.specs import common_settings, model_specs

    sources = chosen_models(context, models or [], None) or config.sources() or registry.default_models
    specs = config.applied_to(model_specs(sources, engine, names.served_model_name))
    lines = read_lines(source)
    if out.exists() and out.samefile(source):
        raise SettingsError(f"{out}: is the input itself; write to another file")
    digest = models_digest(specs, common_settings(engine) if registry.loads_on_demand else None)
    with open_results(out, lines, digest) as results:
        if results:
            print_note(f"{out} already has the results of {len(results):,} of the {len(lines):,} lines.")
        if len(results) < len(lines):
            _answer(lines, results, specs, registry, engine)
        results.finish(lines)
    failures = results.failures
    if failures:
        print_note(f"The first failure is line {min(failures)} of {source}: {failures[min(failures)]}")
    print(f"Wrote {out}: {len(lines) - len(failures):,} succeeded, {len(failures):,} failed")


def _answer(
    lines: list["Line"],
    results: "ResultFile",
    specs: list[ModelSpec],
    settings: RegistrySettings,
    defaults: EngineSettings,
) -> None:
    """Loads the models, and answers the lines that have no result."""
    import uvloop

    from octavo.server.batch.runner import answer_lines
    from octavo.server.progress import progress_bar
    from octavo.server.runtime.registry import start_registry

    logging.getLogger("octavo.requests").setLevel(logging.WARNING)  # the results say what the log would
    # Twice what can run, so that a request is always ready to take the place of one that ends.
    at_once = 2 * max(each.max_num_seqs for each in (defaults, *(spec.settings for spec in specs)))
    with closing(start_registry(specs, settings, defaults, progress=True, is_offline=True)) as registry:
        for note in [note for runtime in registry.runtimes() for note in runtime.model.checkpoint.notes]:
            print_note(note)
        with progress_bar("Answering") as report:
            uvloop.run(answer_lines(registry, lines, results, at_once, report))
