"""`octavo quantize`: exports a model as a quantized GGUF file."""

from pathlib import Path
from typing import Annotated

import typer

from octavo.server.cli.console import print_note
from octavo.server.cli.options import RevisionOption
from octavo.server.errors import SettingsError
from octavo.server.settings import LORA_HELP

_WEIGHT_TYPES = ("q8_0", "q4_0")


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face name, a folder or a model file.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT.gguf", help="The file to write.")],
    weight_type: Annotated[
        str, typer.Option("--type", metavar="|".join(_WEIGHT_TYPES), help="The weights' type.")
    ] = "q8_0",
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer to use instead of the model's.")] = None,
    revision: RevisionOption = None,
    lora: Annotated[list[str] | None, typer.Option(metavar="ADAPTER", help=LORA_HELP)] = None,
    mmproj: Annotated[
        str | None, typer.Option(metavar="FILE", help="The vision tower of a GGUF model.")
    ] = None,
    no_vision: Annotated[bool, typer.Option("--no-vision", help="Leave out the vision tower.")] = False,
) -> None:
    """Write a model as one GGUF file, which llama.cpp reads too. A vision tower goes to mmproj-OUT.gguf.

    \b
    Examples:
      octavo quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf --type q4_0
      octavo quantize BASE merged.gguf --lora ./my-adapter
    """
    from octavo.model.formats.gguf.export import export
    from octavo.model.loader import load_model
    from octavo.server.progress import progress_bar
    from octavo.server.runtime.sizing import format_bytes

    if weight_type.lower() not in _WEIGHT_TYPES:
        raise SettingsError(f"--type must be one of {', '.join(_WEIGHT_TYPES)}, not {weight_type!r}")
    loaded = load_model(
        model,
        weight_type.lower(),
        tokenizer,
        revision=revision,
        lora=lora or (),
        vision=not no_vision,
        mmproj=mmproj,
    )
    for note in loaded.checkpoint.notes:  # they name any part of the model that is left out
        print_note(note)
    with progress_bar("Quantizing") as report:
        written = export(loaded, out, report)
    for path in written:
        print(f"Wrote {path}, {format_bytes(path.stat().st_size)}")
