"""`octavo pull`, `list`, `show` and `rm`: manage the models in Hugging Face's cache."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from octavo.model.errors import ModelError
from octavo.server.cli.console import escape_controls, print_note
from octavo.server.cli.options import JsonOption, RevisionOption

NamesArgument = Annotated[
    list[str], typer.Argument(metavar="MODEL...", help="Hugging Face names or URLs.", show_default=False)
]


def pull(names: NamesArgument, revision: RevisionOption = None) -> None:
    """Download models into Hugging Face's cache.

    \b
    Examples:
      octavo pull HuggingFaceTB/SmolLM2-135M-Instruct
      octavo pull OWNER/NAME-GGUF:Q4_K_M
      octavo pull OWNER/NAME --revision v1.0
    """
    from octavo.model import hub
    from octavo.model.formats.adapters import llama_cpp
    from octavo.model.loader import load_model

    for name in names:
        if name.startswith((".", "/")) and Path(name).exists():
            raise ModelError(name, "is on this disk already; pull takes a Hugging Face name")
        located = hub.download(replace(hub.parse_name(name, revision), with_mmproj=True))
        if not llama_cpp.is_adapter(located.path):  # which names no base to try it on
            load_model(str(located.path))  # so that a model that cannot run says so now
        for note in located.notes:
            print_note(note)
        print(f"{name} is in {located.path}")


def list_models(as_json: JsonOption = False) -> None:
    """List the models in Hugging Face's cache.

    \b
    Example:
      octavo list
    """
    from octavo.model.hub import inventory
    from octavo.server.runtime.sizing import format_bytes

    entries = inventory.entries()
    if as_json:
        print(json.dumps([vars(entry) for entry in entries], indent=2))
    elif not entries:
        print_note("There are no models yet. Try: octavo pull HuggingFaceTB/SmolLM2-135M-Instruct")
    else:
        rows = [("NAME", "SIZE", "DOWNLOADED", "FORMAT")]
        for entry in entries:
            day = time.strftime("%Y-%m-%d", time.localtime(entry.modified))
            rows.append((escape_controls(entry.name), format_bytes(entry.bytes), day, entry.kind))
        width = max(len(name) for name, *_ in rows)
        print("\n".join(f"{name:<{width}}  {size:>8}  {day:<10}  {kind}" for name, size, day, kind in rows))


def show(
    name: Annotated[
        str, typer.Argument(metavar="MODEL", help="A cached Hugging Face name, a folder or a model file.")
    ],
    template: Annotated[bool, typer.Option("--template", help="Print only its chat template.")] = False,
    as_json: JsonOption = False,
    revision: RevisionOption = None,
) -> None:
    """Describe a model, without downloading or running it.

    \b
    Examples:
      octavo show HuggingFaceTB/SmolLM2-135M-Instruct
      octavo show model.gguf --template
    """
    from octavo.model.loader import load_model
    from octavo.server.cli.model_info import format_model_info, model_info

    model = load_model(name, "none", revision=revision, downloads=False, vision=True)
    info = model_info(model)
    if template and "default" not in model.tokenizer.chat_templates:
        raise ModelError(name, "missing: it has no chat template")
    if template:
        print(escape_controls(model.tokenizer.chat_templates["default"]))
    elif as_json:
        print(json.dumps(info, indent=2))
    else:
        print(escape_controls(format_model_info(info)))


def rm(
    names: NamesArgument, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False
) -> None:
    """Remove models from Hugging Face's cache. Other programs share it.

    \b
    Examples:
      octavo rm openai-community/gpt2
      octavo rm OWNER/NAME-GGUF:Q4_K_M --yes
    """
    from octavo.model.hub import parse_name
    from octavo.model.hub.removal import plan_removal
    from octavo.server.runtime.sizing import format_bytes

    removals = {name: plan_removal(parse_name(name)) for name in names}
    listed = ", ".join(f"{name} ({format_bytes(removal.bytes)})" for name, removal in removals.items())
    if not yes:
        typer.confirm(f"Remove {listed}?", abort=True, err=True)
    for name, removal in removals.items():
        try:
            removal.carry_out()
        except OSError as error:
            raise ModelError(name, f"cannot be removed: {error}") from None
    print(f"Removed {listed}")
