"""POST /v1/rerank and /classify, as vLLM shapes them."""

import secrets
import time
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from octavo.model.loader import Model
from octavo.server.api.replies import Json, whole_reply
from octavo.server.api.service import Served
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Delta
from octavo.server.errors import RequestError
from octavo.server.protocol.openai.embeddings import input_usage
from octavo.server.protocol.refusals import PoolingBody, Prompts
from octavo.server.protocol.validation import documented, read_body

router = APIRouter()


def _text(document: Any) -> Any:
    """Cohere's and Jina's clients may send {"text": ...}."""
    return document.get("text") if isinstance(document, dict) else document


class RerankBody(PoolingBody):
    query: str
    documents: list[Annotated[str, BeforeValidator(_text)]] = Field(min_length=1)
    top_n: Integer = Field(0, ge=0, description="0 returns all.")


class ClassifyBody(PoolingBody):
    input: Prompts


@router.post("/v1/rerank", openapi_extra=documented(RerankBody))
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(http: Request, service: Served) -> Response:
    """The documents, most relevant first: by a cross-encoder's score, or else by the cosine of embeddings."""
    body = await read_body(http, RerankBody)
    name, model, pooled = service.accept(body), service.runtime.model, service.runtime.request_builder.pooled
    if model.label_count > 1:
        raise RequestError(
            f"This model has {model.label_count} labels, not one score. Use /classify.", "model"
        )
    if model.label_count:
        pairs = [(body.query, document) for document in body.documents]
        request = await service.workers.run(http, pooled, "classify", pairs, "documents", body.cache_salt)
    else:
        request = await service.workers.run(
            http, pooled, "embed", [body.query, *body.documents], "documents", body.cache_salt
        )

    def word(deltas: list[Delta]) -> Json:
        scores = (
            [_probabilities(model, delta)[0] for delta in deltas] if model.label_count else _cosines(deltas)
        )
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        results = [
            {"index": i, "document": {"text": body.documents[i]}, "relevance_score": scores[i]} for i in best
        ]
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "model": name,
            "usage": input_usage(deltas),
            "results": results,
        }

    return await whole_reply(http, service, request, word)


@router.post("/classify", openapi_extra=documented(ClassifyBody))
async def classify(http: Request, service: Served) -> Response:
    """The likeliest label of each input, and the probability of every label."""
    body = await read_body(http, ClassifyBody)
    name, model = service.accept(body), service.runtime.model
    request = await service.workers.run(
        http, service.runtime.request_builder.pooled, "classify", body.input, "input", body.cache_salt
    )

    def entry(delta: Delta) -> Json:
        probs, labels = _probabilities(model, delta), model.checkpoint.readout.labels
        best = probs.index(max(probs))
        label = labels[best] if best < len(labels) else f"LABEL_{best}"
        return {"index": delta.index, "label": label, "probs": probs, "num_classes": len(probs)}

    def word(deltas: list[Delta]) -> Json:
        head = {
            "id": f"classify-{secrets.token_hex(12)}",
            "object": "list",
            "created": int(time.time()),
            "model": name,
        }
        return head | {
            "data": list(map(entry, deltas)),
            "usage": input_usage(deltas) | {"completion_tokens": 0},
        }

    return await whole_reply(http, service, request, word)


def _probabilities(model: Model, delta: Delta) -> list[float]:
    """Or the plain logits, if the model's configuration asks for those."""
    scores = np.asarray(delta.vector, np.float64)
    match model.checkpoint.readout.squash or ("sigmoid" if len(scores) == 1 else "softmax"):
        case "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        case "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores))
    return list(map(float, scores))


def _cosines(deltas: list[Delta]) -> list[float]:
    """Of the first vector with each of the others."""
    vectors = np.array([delta.vector for delta in deltas], np.float64)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return list(map(float, (vectors[1:] * vectors[0]).sum(axis=1)))
