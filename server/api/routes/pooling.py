"""POST /v1/rerank and /classify"""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from octavo.server.api.body import openapi_body, read_body
from octavo.server.api.replies import pooling_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.pooling import ClassifyBody, RerankBody

router = APIRouter()


@router.post("/v1/rerank", openapi_extra=openapi_body(RerankBody))
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(http_request: Request, service: ServiceDep) -> Response:
    """Sorts documents by relevance: by a cross-encoder's score, or else by the cosine of embeddings."""
    body = await read_body(http_request, RerankBody)
    if not body.documents:  # a search that found nothing; the engine has nothing to do
        lease = await service.lease(http_request, body, "rerank")
        body.check_model(lease.runtime.model)
        return JSONResponse(body.reply(lease.runtime.model, lease.name, []))
    return await pooling_response(http_request, service, body, "rerank")


@router.post("/classify", openapi_extra=openapi_body(ClassifyBody))
async def classify(http_request: Request, service: ServiceDep) -> Response:
    """Returns the likeliest label of each input, and the probability of every label."""
    body = await read_body(http_request, ClassifyBody)
    return await pooling_response(http_request, service, body, "classify")
