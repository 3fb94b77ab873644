"""POST /v1/responses. It stores nothing, so each request carries its whole history."""

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import conversation_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.openai.responses import ResponsesBody

router = APIRouter()


@router.post("/v1/responses", openapi_extra=openapi_body(ResponsesBody))
async def create_response(http_request: Request, service: ServiceDep) -> Response:
    """Answers a list of input items."""
    body = await read_body(http_request, ResponsesBody)
    return await conversation_response(http_request, service, body)
