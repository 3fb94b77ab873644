"""Reads a request's body as JSON, whatever its Content-Type, and describes it in the OpenAPI document."""

import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from octavo.server.api.cancellation import while_serving
from octavo.server.api.service import Service
from octavo.server.api.thread_pools import HAS_IMAGES_KEY, LARGE_BODY_BYTES, STORED_BYTES_KEY
from octavo.server.errors import CLIENT_LEFT, RequestError
from octavo.server.protocol.aliases.rewriting import validate_body
from octavo.server.protocol.fields import ModelBody
from octavo.server.protocol.json_limits import parse_body
from octavo.server.protocol.openai.responses import ResponsesBody
from octavo.server.protocol.validation import RequestModel

M = TypeVar("M", bound=RequestModel)

_COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*{")
_GZIP_MAGIC = b"\x1f\x8b"
_SPELLINGS_KEY = "octavo.spellings"


async def read_body(http_request: Request, schema: type[M]) -> M:
    """Reads, parses and validates the body, and fetches any stored items that it refers to.

    A large body is parsed off the event loop.
    """
    service: Service = http_request.app.state.service
    try:
        raw = await while_serving(service.registry, http_request.body())
    except ClientDisconnect:
        raise RequestError("The connection closed before the whole body came.", status=CLIENT_LEFT) from None
    _refuse_compressed(raw, http_request.headers.get("content-encoding", "").lower())

    def parse() -> M:
        limits = service.settings
        body, spellings = validate_body(
            schema, parse_body(raw, limits.max_json_depth, limits.max_json_values)
        )
        http_request.scope[_SPELLINGS_KEY] = spellings
        return body

    is_small = len(raw) < LARGE_BODY_BYTES
    body = parse() if is_small else await service.thread_pools.run(http_request, parse)
    if isinstance(body, ResponsesBody):
        look_up = partial(body.look_up, http_request.app.state.response_store, key_of(http_request))
        history = look_up() if is_small else await service.thread_pools.run(http_request, look_up)
        if history.stored_bytes:
            http_request.scope[STORED_BYTES_KEY] = history.stored_bytes
            await service.thread_pools.run(http_request, history.read, service.settings)
    http_request.scope[HAS_IMAGES_KEY] = isinstance(body, ModelBody) and body.has_images
    return body


def key_of(http_request: Request) -> bytes:
    """Returns the digest of the request's API key. On a server with no keys, all requests have the same."""
    key: bytes = http_request.scope.get("octavo.key", b"")
    return key


async def respell_errors(http_request: Request) -> AsyncIterator[None]:
    """A dependency of every route, which makes an error name the body's fields as the client spelt them."""
    try:
        yield
    except RequestError as error:
        if spellings := http_request.scope.get(_SPELLINGS_KEY):
            spellings.respell(error)
        raise


def _refuse_compressed(raw: bytes, encoding: str) -> None:
    """Answers a compressed body with a 415.

    The header alone proves nothing, since a proxy that unpacked the body may have left it.
    """
    is_declared = encoding in _COMPRESSIONS
    if raw.startswith(_GZIP_MAGIC) or (is_declared and not _JSON_START.match(raw)):
        message = f"The body is compressed with {encoding if is_declared else 'gzip'}. Send it uncompressed."
        raise RequestError(message, None, "unsupported_content_encoding", 415)


def openapi_body(schema: type[RequestModel]) -> dict[str, Any]:
    """Describes a body for a route's `openapi_extra`. FastAPI never sees the body, so it cannot do that."""
    json_schema = schema.model_json_schema()
    definitions = json_schema.pop("$defs", {})

    def inline_refs(node: Any) -> Any:
        if isinstance(node, list):
            return [inline_refs(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            node = definitions[node["$ref"].rpartition("/")[2]] | node
        return {key: inline_refs(item) for key, item in node.items() if key not in ("$ref", "discriminator")}

    content = {"application/json": {"schema": inline_refs(json_schema)}}
    return {"requestBody": {"required": True, "content": content}}
