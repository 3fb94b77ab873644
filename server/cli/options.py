"""The options that commands share, and `with_settings`, which makes flags from the settings' dataclasses."""

import inspect
import os
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from octavo.server.cli.config_file import ConfigFile, read_config_file
from octavo.server.errors import SettingsError
from octavo.server.settings import DEFAULT_MODEL, REVISION_HELP, flag_name

MODEL_HELP = f"A Hugging Face name, a folder or a model file. Default: {DEFAULT_MODEL}."
ModelFlag = Annotated[str | None, typer.Option("--model", "-m", help="The same as MODEL.")]
ModelOption = Annotated[str | None, typer.Option("--model", "-m", envvar="OCTAVO_MODEL", help=MODEL_HELP)]
UrlOption = Annotated[
    str | None,
    typer.Option(
        envvar="OCTAVO_URL", help="Use this OpenAI-compatible server, and by default its first model."
    ),
]
# This does not read OCTAVO_API_KEY, which is the secret of one's own server and must not go to just any URL.
ClientKeyOption = Annotated[
    str | None, typer.Option(envvar="OCTAVO_CLIENT_API_KEY", help="The key for that server.")
]
RevisionOption = Annotated[str | None, typer.Option(envvar="OCTAVO_REVISION", help=REVISION_HELP)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_ConfigOption = Annotated[
    Path | None,
    typer.Option(
        envvar="OCTAVO_CONFIG", metavar="FILE", help="A TOML file of settings and models. Flags win over it."
    ),
]


def chosen_models(context: typer.Context, arguments: list[str], flag: str | None) -> list[str]:
    """Picks between MODEL and --model. The flag wins over OCTAVO_MODEL, as any flag does over a variable."""
    source = context.get_parameter_source("models")
    if source is not None and source.name == "ENVIRONMENT":
        # The variable is one model. Typer would split a path at its spaces.
        return [os.environ["OCTAVO_MODEL"] if flag is None else flag]
    if flag is not None and arguments not in ([], [flag]):
        given = " and ".join(map(repr, arguments))
        raise SettingsError(f"give one model: the argument is {given}, but --model is {flag!r}")
    return arguments if flag is None else [flag]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command a flag and an OCTAVO_* variable for each field of its dataclass parameters.

    Typer sees one option for each field, and the command gets the dataclasses built from them. A command
    with the parameters `context` and `config` also gets `--config`, whose values come after the variables.
    """
    parameters = dict(inspect.signature(command).parameters)
    if takes_config := "config" in parameters:
        parameters["config"] = parameters["config"].replace(annotation=_ConfigOption, default=None)
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters.values() if is_dataclass(p.annotation)}
    settings = [setting for group in groups.values() for setting in fields(group)]

    @wraps(command)
    def wrapper(**values: Any) -> None:
        parsed = {setting.name: values.pop(setting.name) for setting in settings}
        parsed = {name: tuple(value) if isinstance(value, list) else value for name, value in parsed.items()}
        if takes_config:
            config = values["config"] = _read_config(values["config"], values["context"], parsed)
            parsed |= config.server_values()
        command(**values, **{name: _build_settings(group, parsed) for name, group in groups.items()})

    flattened = [p for p in parameters.values() if p.name not in groups]
    flattened += map(_to_parameter, settings)
    wrapper.__signature__ = inspect.Signature(flattened)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flattened}
    return wrapper


def variable_name(setting: Field[Any]) -> str:
    return f"OCTAVO_{setting.name.upper()}"


def _build_settings(group: Any, given: dict[str, Any]) -> Any:
    """Builds one of the settings' dataclasses from those of the values that are its fields."""
    for setting in fields(group):
        # A missing secret often leaves its variable empty. Taking that for "no key" would let everybody in.
        is_secret = not setting.repr
        if is_secret and not given[setting.name] and variable_name(setting) in os.environ:
            raise SettingsError(f"{variable_name(setting)} is set but empty; give it a value, or unset it")
    return group(**{each.name: given[each.name] for each in fields(group) if given[each.name] is not None})


def _read_config(path: Path | None, context: typer.Context, parsed: dict[str, Any]) -> ConfigFile:
    """Reads the file, if there is one, and tells it which settings a flag or a variable has given."""
    if path is None:
        return ConfigFile()
    sources = {name: context.get_parameter_source(name) for name in parsed}
    given = (name for name, source in sources.items() if source and source.name != "DEFAULT")
    return replace(read_config_file(path), overrides={name: parsed[name] for name in given})


def _to_parameter(setting: Field[Any]) -> inspect.Parameter:
    """Declares a setting as the keyword parameter from which Typer makes its option."""
    annotation = setting.type
    default = setting.default
    metavar = None
    if get_origin(setting.type) is tuple:  # a repeatable flag
        annotation = list[str] | None
        default = None
        metavar = "<str>"
    elif get_origin(setting.type) is Literal:  # the settings check the choice
        annotation = str
        metavar = "|".join(get_args(setting.type))
    option = typer.Option(
        default,
        flag_name(setting.name),
        envvar=variable_name(setting),
        metavar=metavar,
        help=setting.metadata["help"],
    )
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation
    )
