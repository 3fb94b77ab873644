"""POST /v1/completions"""

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import generation_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.openai.completions import CompletionBody

router = APIRouter()


@router.post("/v1/completions", openapi_extra=openapi_body(CompletionBody))
async def create_completion(http_request: Request, service: ServiceDep) -> Response:
    """Continues a text."""
    body = await read_body(http_request, CompletionBody)
    lease = await service.lease(http_request, body, "completion")
    request = await service.thread_pools.run(
        http_request, body.to_request, lease.runtime.request_builder, service.settings
    )
    encoder = body.reply_encoder(request, lease.name, lease.runtime.model.tokenizer)
    return await generation_response(http_request, service, lease, request, encoder, stream=body.stream)
