"""Reads the TOML file of `--config`: the server's settings, and a table for each model.

A key is a flag's name, so the settings' dataclasses are the file's schema too.
"""

import json
import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast, get_origin

from octavo.server.errors import SettingsError
from octavo.server.settings import (
    ANY_NAME,
    OF_ONE_MODEL,
    SAMPLING_DEFAULTS,
    EngineSettings,
    HttpSettings,
    ModelSpec,
    RegistrySettings,
    ShardSettings,
    check_setting,
)

_SETTINGS = {
    setting.name: setting
    for group in (HttpSettings, EngineSettings, RegistrySettings, ShardSettings)
    for setting in fields(group)
}
_NAMES = "served_model_name"
_SAMPLING = "sampling_defaults"
_SERVER_KEYS = {*_SETTINGS, *SAMPLING_DEFAULTS, "model", "models"}
# All the models share one pool of threads.
_MODEL_KEYS = {*(each.name for each in fields(EngineSettings)), *SAMPLING_DEFAULTS, "model", _NAMES} - {
    "threads"
}
# What people and other programs call a key, where the nearest spelling would be another key.
_OTHER_WORDS = {
    **dict.fromkeys(("name", "names", "alias", "aliases"), _NAMES),
    **dict.fromkeys(("context", "context_length", "ctx_size", "num_ctx", "n_ctx"), "max_model_len"),
    **dict.fromkeys(("path", "source", "file"), "model"),
    **dict.fromkeys(("adapter", "adapters"), "lora"),
}
_PATHS = ("kv_cache_dir", "models_dir", "ssl_certfile", "ssl_keyfile")
_PATHS_OR_TEXTS = ("model", "lora", "draft_model", "mmproj", "tokenizer", "chat_template")


@dataclass(frozen=True)
class ConfigFile:
    """A file's checked values, by the settings' names. The empty one stands for no file."""

    server: Mapping[str, Any] = field(default_factory=dict)
    models: Sequence[Mapping[str, Any]] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)  # the flags and variables that were given

    def server_values(self) -> dict[str, Any]:
        """Gives the settings at the top of the file, as the flags and variables leave them."""
        return _layered(self.server, self.overrides)

    def sources(self) -> list[str]:
        return [table["model"] for table in self.models]

    def applied_to(self, specs: Sequence[ModelSpec]) -> list[ModelSpec]:
        """Gives each model the settings of its table, which it may name by its source or by a served name."""
        unused = list(self.models)
        applied = []
        for number, spec in enumerate(specs):
            table = next((each for each in unused if _is_same(spec.source, each["model"])), None)
            table = table or next((each for each in unused if spec.source in each.get(_NAMES, ())), None)
            if table is not None:
                unused.remove(table)
                spec = self._with_table(spec, table, is_first=number == 0)
            applied.append(spec)
        return applied

    def _with_table(self, spec: ModelSpec, table: Mapping[str, Any], *, is_first: bool) -> ModelSpec:
        """A flag that describes one model wins only for the first."""
        flags = {
            name: value
            for name, value in self.overrides.items()
            if name in _MODEL_KEYS and name != _NAMES and (is_first or name not in OF_ONE_MODEL)
        }
        values = _layered({_SAMPLING: spec.settings.sampling_defaults}, table, flags)
        source = values.pop("model")
        names = values.pop(_NAMES, spec.names)
        if _NAMES in self.overrides and set(spec.names) - {ANY_NAME}:
            names = spec.names
        elif ANY_NAME in spec.names:  # which is for every model, and takes no name away
            names = tuple(dict.fromkeys((*names, ANY_NAME)))
        try:
            return ModelSpec(source, replace(spec.settings, **values), names)
        except SettingsError as error:
            raise SettingsError(f"{error} (for {source!r})") from None


def _is_same(source: str, other: str) -> bool:
    """Says whether two models have one name, or one path however it is spelt."""
    first, second = (os.path.expanduser(each) for each in (source, other))  # noqa: PTH111 (never raises)
    return source == other or (os.path.lexists(first) and os.path.realpath(first) == os.path.realpath(second))


def read_config_file(path: Path) -> ConfigFile:
    """Reads and checks a file, or raises a SettingsError that names it."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _parse(document, path.absolute().parent)
    except OSError as error:
        raise SettingsError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path}: byte {error.start:,} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path}: not valid TOML: {error}") from None
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _parse(document: dict[str, Any], folder: Path) -> ConfigFile:
    tables = document.pop("models", [])
    is_well_formed = isinstance(tables, list) and all(isinstance(table, dict) for table in tables)
    if not is_well_formed or isinstance(document.get("model"), dict | list):
        raise SettingsError('give each model a table that starts with [[models]], and has model = "MODEL"')
    server = _read_table(document, _SERVER_KEYS, folder)
    if "model" in server and tables:
        raise SettingsError("model is given both at the top and in [[models]]; give each model a table")
    models = [{"model": server.pop("model")}] if "model" in server else []
    for number, table in enumerate(tables, 1):
        try:
            models.append(_read_table(table, _MODEL_KEYS, folder))
            if "model" not in models[-1]:
                raise SettingsError("the key model is missing")
        except SettingsError as error:
            raise SettingsError(f"in [[models]] number {number}, {error}") from None
    return ConfigFile(server, models)


def _read_table(table: Mapping[str, Any], known: Collection[str], folder: Path) -> dict[str, Any]:
    """Checks a table's keys and values. The sampling keys become one setting, as the flag has them."""
    from octavo.server.runtime.params import parse_sampling_defaults

    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            raise _unknown_key(key, value, known)
        if name in values:
            raise SettingsError(f"{key} is given twice, with hyphens and with underscores")
        if name == _SAMPLING and isinstance(value, dict):
            value = json.dumps({key.replace("-", "_"): each for key, each in value.items()}, default=str)
        if name == "model" and not (isinstance(value, str) and value):
            raise SettingsError("model must be a name or a path, in quotes")
        value = _checked(_SETTINGS[name], key, value) if name in _SETTINGS else value
        values[name] = _with_paths_from(folder, name, value)
    if sampling := {name: values.pop(name) for name in SAMPLING_DEFAULTS if name in values}:
        text = json.dumps(sampling, default=repr)
        parse_sampling_defaults(text, "a sampling default")
        values = _layered(values, {_SAMPLING: text})
    return values


def _unknown_key(key: str, value: Any, known: Collection[str]) -> SettingsError:
    name = key.lower().strip("-").replace("-", "_")
    if name in _SERVER_KEYS and name not in known:
        return SettingsError(f"{key} is for the whole server, so put it above the first [[models]]")
    nearest = _OTHER_WORDS.get(name) or get_close_matches(name, sorted(known), 1, cutoff=0)[0]
    if isinstance(value, dict) and not get_close_matches(name, ["models", _SAMPLING]):
        return SettingsError(f"unknown table {key!r:.60}; the server's keys come first, and then [[models]]")
    return SettingsError(f"unknown key {key!r:.60}; the nearest is {nearest.replace('_', '-')}")


def _checked(setting: Field[Any], key: str, value: Any) -> Any:
    """Checks a value's type and range. An error never quotes a text, which may be a secret."""
    from pydantic import TypeAdapter, ValidationError

    kind = cast(Any, setting.type)
    if get_origin(kind) is tuple:  # a repeatable flag takes a list, or one value
        value = tuple(value) if isinstance(value, list) else (value,)
    try:
        TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        is_quoted = isinstance(value, str) and fault["type"] in ("int_type", "bool_type")
        demand = fault["msg"].replace("Input should", "must")
        raise SettingsError(f"{key} {demand}{', with no quotes' if is_quoted else ''}") from None
    check_setting(setting, value, key)
    return value


def _with_paths_from(folder: Path, name: str, value: Any) -> Any:
    """Takes a relative path from the file's folder. What may be a name is a path only if it is there."""
    if isinstance(value, tuple):
        return tuple(_with_paths_from(folder, name, each) for each in value)
    if name not in (*_PATHS, *_PATHS_OR_TEXTS) or not value or value.startswith("~"):
        return value
    is_path = name in _PATHS or value.startswith(("./", "../")) or os.path.lexists(folder / value)
    return str(folder / value) if is_path else value


def _layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges settings, of which the later win. Sampling defaults are merged one by one."""
    merged = {name: value for layer in layers for name, value in layer.items()}
    if len(texts := [layer[_SAMPLING] for layer in layers if layer.get(_SAMPLING)]) > 1:
        from octavo.server.runtime.params import parse_sampling_defaults

        sampling = {name: value for text in texts for name, value in parse_sampling_defaults(text).items()}
        merged[_SAMPLING] = json.dumps(sampling)
    return merged
