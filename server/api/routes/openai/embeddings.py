"""POST /v1/embeddings"""

from fastapi import APIRouter, Request, Response

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import pooling_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.openai.embeddings import EmbeddingsBody

router = APIRouter()


@router.post("/v1/embeddings", openapi_extra=openapi_body(EmbeddingsBody))
async def create_embeddings(http_request: Request, service: ServiceDep) -> Response:
    """Returns a vector for each input."""
    body = await read_body(http_request, EmbeddingsBody)
    return await pooling_response(http_request, service, body, "embed")
