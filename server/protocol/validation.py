"""Reads a request's body as JSON, whatever its Content-Type, and checks it against a model."""

import re
from functools import partial
from typing import Any, TypeVar, cast

import pydantic_core
from fastapi import Request
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from octavo.server.api.thread_pools import LARGE_BODY
from octavo.server.errors import CLIENT_LEFT, RequestError
from octavo.server.protocol.json_limits import parse
from octavo.server.settings import HttpSettings


def _stop_at_first_faults(schema: Any) -> None:
    """Otherwise pydantic reports each bad item of a list, which takes a thousand times its size in memory."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
    for part in schema if isinstance(schema, list) else ():
        _stop_at_first_faults(part)


class RequestModel(BaseModel):
    """An object in a body. A field that is null counts as left out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow", frozen=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        _stop_at_first_faults(schema := handler(source))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        return {key: item for key, item in value.items() if item is not None}


S = TypeVar("S", bound=RequestModel)
T = TypeVar("T")

_MOST_FAULTS = 1000  # listing many more, only to name the first, would stall the server
_COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*{")
_GZIP = b"\x1f\x8b"


async def read_body(http: Request, shape: type[S]) -> S:
    service = http.app.state.service
    try:
        raw = await service.workers.while_serving(http.body())
    except ClientDisconnect:
        raise RequestError("The connection closed before the whole body came.", status=CLIENT_LEFT) from None
    _refuse_compressed(raw, http.headers.get("content-encoding", "").lower())
    check = partial(_checked, raw, shape, service.settings)
    return check() if len(raw) < LARGE_BODY else cast(S, await service.workers.run(http, check))


def _refuse_compressed(raw: bytes, encoding: str) -> None:
    """The header alone proves nothing, since a proxy that unpacked the body may have left it."""
    if raw.startswith(_GZIP) or (encoding in _COMPRESSIONS and not _JSON_START.match(raw)):
        fault = f"The body is compressed with {encoding if encoding in _COMPRESSIONS else 'gzip'}."
        raise RequestError(f"{fault} Send it uncompressed.", None, "unsupported_content_encoding", 415)


def _checked(raw: bytes, shape: type[S], limits: HttpSettings) -> S:
    return validated(shape, parse(raw, limits.max_json_depth, limits.max_json_values))


def validated(shape: type[S], value: Any) -> S:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        if error.error_count() > _MOST_FAULTS:
            raise RequestError(f"The body has {error.error_count():,} invalid fields.") from None
        raise _explained(error.errors()[0]) from None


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


def documented(shape: type[RequestModel]) -> dict[str, Any]:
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
