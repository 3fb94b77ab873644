"""POST /v1/messages and /v1/messages/count_tokens, which are Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import conversation_response, json_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.anthropic.body import CountTokensBody, MessagesBody
from octavo.server.protocol.anthropic.reply import PING_DATA

router = APIRouter()


@router.post("/v1/messages", openapi_extra=openapi_body(MessagesBody))
async def create_message(http_request: Request, service: ServiceDep) -> Response:
    """Answers a conversation."""
    body = await read_body(http_request, MessagesBody)
    return await conversation_response(http_request, service, body, ping_data=PING_DATA)


@router.post("/v1/messages/count_tokens", openapi_extra=openapi_body(CountTokensBody))
async def count_tokens(http_request: Request, service: ServiceDep) -> Response:
    """Counts the tokens of a conversation's prompt, even if they would not fit the context."""
    body = await read_body(http_request, CountTokensBody)
    runtime = (await service.lease(http_request, body, "chat")).runtime
    return await json_response(http_request, service, lambda: body.count(runtime.request_builder))
