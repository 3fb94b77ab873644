"""Checks what a Python program passes, by the same rules as flags and request bodies."""

import os
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, TypeVar, cast, get_origin

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.errors import RequestError, SettingsError
from octavo.server.protocol.validation import RequestModel, validate

M = TypeVar("M", bound=RequestModel)


def validate_arguments(schema: type[M], /, **arguments: Any) -> M:
    """Validates arguments as the fields of a body.

    They go through JSON, so that tuples, arrays and the `openai` client's objects count as what they stand
    for.
    """
    try:
        text = pydantic_core.to_json(arguments, fallback=_to_jsonable)
    except pydantic_core.PydanticSerializationError as error:
        raise RequestError(f"{' or '.join(arguments)} is not valid: {error}") from None
    return validate(schema, pydantic_core.from_json(text))


def _to_jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has nothing like a {type(value).__name__}")


def refuse_unknown_keywords(keywords: Mapping[str, Any], known: list[str]) -> None:
    """Raises a TypeError, as Python does for an unknown keyword argument, but with a hint."""
    for name in keywords.keys() - set(known):
        message = f"unexpected keyword argument {name!r}."
        if name in SamplingParams.model_fields:
            message += " It belongs in SamplingParams."
        elif matches := get_close_matches(name, known, 1):
            message += f" Did you mean {matches[0]}?"
        raise TypeError(message)


def settings_from(settings_class: type[Any], keywords: Mapping[str, Any]) -> Any:
    """Builds a settings dataclass from those of the keyword arguments that are its fields."""
    values = {}
    for setting in fields(settings_class):
        if setting.name not in keywords:
            continue
        value = keywords[setting.name]
        setting_type = cast(Any, setting.type)
        if get_origin(setting_type) is tuple and isinstance(value, str | os.PathLike):
            value = (value,)  # a repeatable flag, given once
        value = list(map(_path_as_text, value)) if isinstance(value, list | tuple) else _path_as_text(value)
        try:
            values[setting.name] = TypeAdapter(setting_type).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].replace("Input should", "must")
            raise SettingsError(f"{setting.name} {problem}") from None
    return settings_class(**values)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
