"""Reads a request's body as JSON, whatever its Content-Type, and checks it against a model."""

import asyncio
import codecs
from functools import partial
from typing import Any, TypeVar

import pydantic_core
from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from octavo.server.errors import CLIENT_LEFT, RequestError


class Shape(BaseModel):
    """An object in a body. A field that is null counts as left out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        return {key: item for key, item in value.items() if item is not None}


S = TypeVar("S", bound=Shape)
T = TypeVar("T")

_QUICK_BYTES = 1 << 15  # a body that the event loop checks sooner than it could hand it to a thread


async def read_body(http: Request, shape: type[S]) -> S:
    try:
        raw = await http.body()
    except ClientDisconnect:
        raise RequestError("The connection closed before the whole body came.", status=CLIENT_LEFT) from None
    parse = partial(_parse, raw, shape, http.app.state.service.settings.max_json_depth)
    return parse() if len(raw) < _QUICK_BYTES else await asyncio.to_thread(parse)


def _parse(raw: bytes, shape: type[S], deepest: int) -> S:
    try:
        # Unlike the standard parser, this one refuses NaN, half a surrogate pair and bottomless nesting.
        value = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if raw.count(b"[") + raw.count(b"{") > deepest and _depth(value) > deepest:
        raise RequestError(
            f"The body may nest at most {deepest} deep. The server's --max-json-depth sets that."
        )
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        raise _explained(error.errors()[0]) from None


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return depth


def required(value: T | None, param: str) -> T:
    """For a field that only some kinds of an object need."""
    if value is None:
        raise _missing(param)
    return value


def _missing(param: str) -> RequestError:
    return RequestError(f"{param} is required.", param, "missing_required_parameter")


def _explained(fault: pydantic_core.ErrorDetails) -> RequestError:
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    if fault["type"] == "missing":
        return _missing(param)
    problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "must").rstrip(".")
    separator = " " if problem.startswith("must") else ": "
    return RequestError(f"{param or 'The body'}{separator}{problem}.", param or None, "invalid_value")


def documented(shape: type[Shape]) -> dict[str, Any]:
    """What the OpenAPI document says of a body, which FastAPI never sees and so cannot work out."""
    schema = shape.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(item) for item in node]
        if not isinstance(node, dict):
            return node
        named = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {
            key: inlined(item) for key, item in (named | node).items() if key not in ("$ref", "discriminator")
        }

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(schema)}}}}
