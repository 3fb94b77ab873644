"""Checks what a Python program passes, by the same rules as flags and request bodies."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, Literal, TypedDict, TypeVar, cast, get_origin

import pydantic_core
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from octavo.model.errors import ModelError
from octavo.server.decoding.grammar.messages import Rule
from octavo.server.decoding.sampling.params import Integer, SamplingParams
from octavo.server.errors import RequestError, SettingsError
from octavo.server.protocol.logprobs import MOST_ALTERNATIVES
from octavo.server.protocol.messages import ChatMessage
from octavo.server.protocol.structured import ResponseFormat, Schema, StructuredOutputs, content_rule
from octavo.server.protocol.tools import ChatFields, Effort
from octavo.server.protocol.validation import RequestModel, validated

S = TypeVar("S", bound=RequestModel)

_METHODS = {"/v1/completions": "generate()", "/v1/embeddings": "embed()", "start with ": "pass "}


class Options(TypedDict, total=False):
    logprobs: int | None
    json_schema: Mapping[str, Any] | type[BaseModel] | None
    structured_outputs: Mapping[str, Any] | None


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: Effort | None
    chat_template_kwargs: Mapping[str, Any] | None


class CheckedOptions(ChatFields):
    logprobs: Integer | None = Field(None, ge=0, le=MOST_ALTERNATIVES)
    json_schema: Schema | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning_effort: Effort | None = None

    def content(self) -> Rule | None:
        schema = self.json_schema
        asked = None if schema is None else ResponseFormat(type="json_schema", schema=schema)
        return content_rule("json_schema", asked, self.structured_outputs)


class Conversation(RequestModel):
    messages: list[ChatMessage] = Field(min_length=1)


def checked_options(options: Mapping[str, Any], *, chat: bool) -> CheckedOptions:
    refuse_unknown(options, list((ChatOptions if chat else Options).__annotations__))
    if isinstance(schema := options.get("json_schema"), type) and issubclass(schema, BaseModel):
        options = {**options, "json_schema": schema.model_json_schema()}
    return checked(CheckedOptions, **options)


def checked(shape: type[S], /, **values: Any) -> S:
    """Through JSON, so that tuples, arrays and the `openai` client's objects count as what they stand for."""
    try:
        text = pydantic_core.to_json(values, fallback=_plain)
    except pydantic_core.PydanticSerializationError as error:
        raise RequestError(f"{' or '.join(values)} is not valid: {error}") from None
    return validated(shape, pydantic_core.from_json(text))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has nothing like a {type(value).__name__}")


def refuse_unknown(given: Mapping[str, Any], known: list[str]) -> None:
    for name in given.keys() - set(known):
        hint = "".join(f" Did you mean {close}?" for close in get_close_matches(name, known, 1))
        hint = " It belongs in SamplingParams." if name in SamplingParams.model_fields else hint
        raise TypeError(f"unexpected keyword argument {name!r}.{hint}")


def settings_from(group: type[Any], given: Mapping[str, Any]) -> Any:
    """Takes those of the keyword arguments that are fields of `group`."""
    values = {}
    for setting in fields(group):
        if setting.name not in given:
            continue
        value, kind = given[setting.name], cast(Any, setting.type)
        if get_origin(kind) is tuple and isinstance(value, str):
            value = (value,)
        try:
            plain = os.fspath(value) if isinstance(value, os.PathLike) else value
            values[setting.name] = TypeAdapter(kind).validate_python(plain)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].replace("Input should", "must")
            raise SettingsError(f"{setting.name} {problem}") from None
    return group(**values)


@contextmanager
def in_python_terms() -> Iterator[None]:
    """Messages name flags and routes, for which a program has keyword arguments and methods."""
    try:
        yield
    except ModelError as error:
        error.args = ModelError(error.source, _with_keywords(error.cause)).args
        raise
    except SettingsError as error:
        error.args = SettingsError(_with_keywords(error.fault), error.given).args
        raise
    except RequestError as error:
        error.hint = _with_keywords(error.hint)
        for route, method in _METHODS.items():
            error.hint = error.hint.replace(route, method)
        error.args = (error.message,)
        raise


def _with_keywords(words: str) -> str:
    return re.sub(r"(?<![^ ,])--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), words)
