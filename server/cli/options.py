"""Makes a flag and an OCTAVO_* variable of each field of the settings that a command takes."""

import inspect
import os
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from octavo.server.errors import SettingsError
from octavo.server.settings import DEFAULT_MODEL, flag_name

MODEL_HELP = f"A Hugging Face name, a folder or a model file. Default: {DEFAULT_MODEL}."
ModelArgument = Annotated[
    str,
    typer.Argument(metavar="[MODEL]", envvar="OCTAVO_MODEL", show_default=False, help=MODEL_HELP),
]
ModelFlag = Annotated[str | None, typer.Option("--model", "-m", help="The same as MODEL.")]
ModelOption = Annotated[str | None, typer.Option("--model", "-m", envvar="OCTAVO_MODEL", help=MODEL_HELP)]
UrlOption = Annotated[
    str | None,
    typer.Option(
        envvar="OCTAVO_URL", help="Use this OpenAI-compatible server, and by default its first model."
    ),
]
# Not OCTAVO_API_KEY, which is the secret of one's own server and must not go to just any URL.
ClientKeyOption = Annotated[
    str | None, typer.Option(envvar="OCTAVO_CLIENT_API_KEY", help="The key for that server.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def chosen_model(context: typer.Context, argument: str, flag: str | None) -> str:
    """Picks between MODEL and --model. The flag wins over OCTAVO_MODEL, as any flag does over a variable."""
    if flag is None:
        return argument
    source = context.get_parameter_source("model")
    if source is not None and source.name == "COMMANDLINE" and argument != flag:
        raise SettingsError(f"give one model: the argument is {argument!r}, but --model is {flag!r}")
    return flag


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads each dataclass parameter into options for Typer, and gathers them again for the command."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if is_dataclass(p.annotation)}

    @wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            given = {setting.name: values.pop(setting.name) for setting in fields(group)}
            for setting in fields(group):
                # As happens when a secret is missing. Taking it for "no key" would let everybody in.
                if not setting.repr and not given[setting.name] and variable_name(setting) in os.environ:
                    raise SettingsError(
                        f"{variable_name(setting)} is set but empty; give it a value, or unset it"
                    )
            values[name] = group(
                **{k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}
            )
        command(**values)

    spread = [p for p in parameters if p.name not in groups]
    spread += [_option(setting) for group in groups.values() for setting in fields(group)]
    gather.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return gather


def variable_name(setting: Field[Any]) -> str:
    return f"OCTAVO_{setting.name.upper()}"


def _option(setting: Field[Any]) -> inspect.Parameter:
    kind, default, metavar = setting.type, setting.default, None
    if get_origin(kind) is tuple:
        kind, default, metavar = list[str] | None, None, "<str>"
    elif get_origin(kind) is Literal:  # the settings check the choice
        kind, metavar = str, "|".join(get_args(kind))
    option = typer.Option(
        default,
        flag_name(setting.name),
        envvar=variable_name(setting),
        metavar=metavar,
        help=setting.metadata["help"],
    )
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)
