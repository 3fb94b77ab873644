"""POST /v1/embeddings"""

import base64
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from octavo.server.api.replies import Json, whole_reply
from octavo.server.api.service import Served
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.pooling import check_dimensions, embedding
from octavo.server.engine.request import Delta, total_usage
from octavo.server.protocol.refusals import PoolingBody, Prompts
from octavo.server.protocol.validation import documented, read_body

router = APIRouter()


class EmbeddingsBody(PoolingBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1, description="Keep this many of the first elements.")


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingsBody))
async def create_embeddings(http: Request, service: Served) -> Response:
    """A vector for each input."""
    body = await read_body(http, EmbeddingsBody)
    name, model = service.accept(body), service.runtime.model
    check_dimensions(model, body.dimensions)
    request = await service.workers.run(
        http, service.runtime.request_builder.pooled, "embed", body.input, "input", body.cache_salt
    )

    def entry(delta: Delta) -> Json:
        vector = embedding(model, delta, body.dimensions)
        worded = (
            base64.b64encode(vector.tobytes()).decode()
            if body.encoding_format == "base64"
            else vector.tolist()
        )
        return {"object": "embedding", "index": delta.index, "embedding": worded}

    def word(deltas: list[Delta]) -> Json:
        return {
            "object": "list",
            "model": name,
            "data": (entry(delta) for delta in deltas),
            "usage": input_usage(deltas),
        }

    return await whole_reply(http, service, request, word)


def input_usage(deltas: list[Delta]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), total_usage(deltas).prompt_tokens)
