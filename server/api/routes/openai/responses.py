"""POST /v1/responses, and the routes that read and delete the responses that it has stored."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from octavo.server.api.body import key_of, openapi_body, read_body
from octavo.server.api.replies import conversation_response, json_response
from octavo.server.api.service import ServiceDep
from octavo.server.protocol.openai.response_history import input_items_page
from octavo.server.protocol.openai.response_store import ResponseStore
from octavo.server.protocol.openai.responses import ResponsesBody
from octavo.server.protocol.refusals import unsupported
from octavo.server.protocol.replies import Json

router = APIRouter()


@router.post("/v1/responses", openapi_extra=openapi_body(ResponsesBody))
async def create_response(http_request: Request, service: ServiceDep) -> Response:
    """Answers a list of input items."""
    body = await read_body(http_request, ResponsesBody)
    return await conversation_response(http_request, service, body)


@router.post("/v1/responses/input_tokens", openapi_extra=openapi_body(ResponsesBody))
async def count_input_tokens(http_request: Request, service: ServiceDep) -> Response:
    """Counts the tokens of the prompt that a request would have."""
    body = await read_body(http_request, ResponsesBody)
    runtime = (await service.lease(http_request, body, "chat")).runtime

    def count() -> Json:
        tokens = runtime.request_builder.chat_tokens(body.to_chat())
        return {"object": "response.input_tokens", "input_tokens": len(tokens)}

    return await json_response(http_request, service, count)


@router.get("/v1/responses/{response_id}")
async def get_response(http_request: Request, response_id: str) -> Response:
    """Returns a stored response."""
    stored = _store(http_request).response(key_of(http_request), response_id)
    if http_request.query_params.get("stream", "false").lower() not in ("false", "0", ""):
        raise unsupported("stream", "A stored response comes whole, so leave it out.")
    return Response(stored.json, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(http_request: Request, response_id: str) -> Response:
    """Deletes a stored response. Later responses that continue it keep its items."""
    _store(http_request).delete(key_of(http_request), response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(http_request: Request, response_id: str) -> Response:
    """Lists the items that a stored response was made from. It takes `limit`, `order` and `after`."""
    stored = _store(http_request).response(key_of(http_request), response_id)
    return Response(input_items_page(stored.turn, http_request.query_params), media_type="application/json")


def _store(http_request: Request) -> ResponseStore:
    store: ResponseStore = http_request.app.state.response_store
    return store
