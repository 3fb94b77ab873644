"""POST /v1/responses. It stores nothing, so each request carries its whole history."""

from fastapi import APIRouter, Request, Response

from octavo.server.api.replies import reply
from octavo.server.api.service import Served
from octavo.server.protocol.openai.response_events import ResponsesDialect
from octavo.server.protocol.openai.responses import ResponsesBody
from octavo.server.protocol.validation import documented, read_body

router = APIRouter()


@router.post("/v1/responses", openapi_extra=documented(ResponsesBody))
async def create_response(http: Request, service: Served) -> Response:
    """Answers a list of input items."""
    body = await read_body(http, ResponsesBody)
    model = service.accept(body)
    request = await service.workers.run(http, body.request, service.runtime.request_builder)
    dialect = ResponsesDialect({"model": model, **body.settings(request)}, service.runtime.model.tokenizer)
    return await reply(http, service, request, dialect, stream=body.stream)
