"""POST /v1/responses. It stores nothing, so each request carries its whole history."""

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import generation_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.openai.responses import ResponsesBody

router = APIRouter()


@router.post("/v1/responses", openapi_extra=openapi_body(ResponsesBody))
async def create_response(http_request: Request, service: ServiceDep) -> Response:
    """Answers a list of input items."""
    body = await read_body(http_request, ResponsesBody)
    model_name = service.accept(body)
    request = await service.thread_pools.run(http_request, body.to_request, service.runtime.request_builder)
    encoder = body.reply_encoder(request, model_name, service.runtime.model.tokenizer)
    return await generation_response(http_request, service, request, encoder, stream=body.stream)
