"""POST /tokenize and /detokenize"""

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import json_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.tokenize import DetokenizeBody, TokenizeBody

router = APIRouter()


@router.post("/tokenize", openapi_extra=openapi_body(TokenizeBody))
async def tokenize(http_request: Request, service: ServiceDep) -> Response:
    """Returns the tokens that the generating routes make of a prompt or of messages."""
    body = await read_body(http_request, TokenizeBody)
    lease = await service.lease(http_request, body, "chat" if body.messages else "completion")
    return await json_response(http_request, service, lambda: body.reply(lease.runtime))


@router.post("/detokenize", openapi_extra=openapi_body(DetokenizeBody))
async def detokenize(http_request: Request, service: ServiceDep) -> Response:
    """Returns the text of some tokens, with control tokens spelt out."""
    body = await read_body(http_request, DetokenizeBody)
    lease = await service.lease(http_request, body, "completion")
    return await json_response(http_request, service, lambda: body.reply(lease.runtime))
