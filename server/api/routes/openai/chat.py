"""POST /v1/chat/completions"""

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import conversation_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.openai.chat import ChatBody

router = APIRouter()


@router.post("/v1/chat/completions", openapi_extra=openapi_body(ChatBody))
async def create_chat_completion(http_request: Request, service: ServiceDep) -> Response:
    """Answers a conversation."""
    body = await read_body(http_request, ChatBody)
    return await conversation_response(http_request, service, body)
