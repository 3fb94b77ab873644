"""POST /v1/chat/completions"""

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import generation_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.openai.chat import ChatBody

router = APIRouter()


@router.post("/v1/chat/completions", openapi_extra=openapi_body(ChatBody))
async def create_chat_completion(http_request: Request, service: ServiceDep) -> Response:
    """Answers a conversation."""
    body = await read_body(http_request, ChatBody)
    model_name = service.accept(body)
    request = await service.thread_pools.run(http_request, body.to_request, service.runtime.request_builder)
    encoder = body.reply_encoder(request, model_name, service.runtime.model.tokenizer)
    return await generation_response(http_request, service, request, encoder, stream=body.stream)
