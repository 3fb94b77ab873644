"""The base of the bodies that ask for vectors or scores, and /v1/rerank and /classify in vLLM's formats."""

import secrets
import time
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from octavo.model.loader import Model
from octavo.server.decoding.sampling.params import Integer, Salt
from octavo.server.engine.request import Delta, Request, total_usage
from octavo.server.errors import RequestError
from octavo.server.protocol.fields import ModelBody, Prompts
from octavo.server.protocol.refusals import REFUSED_IN_POOLING, refuse_extras
from octavo.server.protocol.replies import Json
from octavo.server.protocol.validation import RequestModel, disagreement
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.runtime.truncation import Truncation

_SIDES: dict[object, Literal["left", "right"]] = {"START": "left", "END": "right"}


def _upper_if_string(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


class TruncationFields(RequestModel):
    """The fields that ask for long inputs to be cut, in vLLM's, Cohere's, TEI's and Ollama's ways."""

    truncate: Annotated[
        Literal[True, False, "NONE", "START", "END"] | None, BeforeValidator(_upper_if_string)
    ] = Field(None, description="Whether to cut a long input, or which end to cut off.")
    truncate_prompt_tokens: Integer | None = Field(
        None, ge=-1, description="Cut each input to this many tokens. -1 is the model's own length."
    )
    truncation_side: Literal["left", "right"] | None = None

    def to_truncation(self, max_tokens_per_doc: int | None = None) -> Truncation:
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")
        enabled = None if self.truncate is None else self.truncate not in (False, "NONE")
        counts = {
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
            "max_tokens_per_doc": max_tokens_per_doc,
        }
        for name in (name for name, count in counts.items() if count):
            if enabled is False:
                raise disagreement("truncate", name)
            enabled = True
        side = _SIDES.get(self.truncate) or self.truncation_side
        if self.truncation_side not in (None, side):
            raise disagreement("truncation_side", "truncate")
        max_tokens = None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        return Truncation(enabled, max_tokens, max_tokens_per_doc, side or "right")


class PoolingBody(ModelBody, TruncationFields):
    """A body that asks for a vector or a score for each input. Its reply is never streamed."""

    cache_salt: Salt = ""

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        refuse_extras(self, REFUSED_IN_POOLING)
        return self

    def check_model(self, model: Model) -> None:
        """Refuses a request that this model cannot answer. It must be quick: it runs on the event loop."""

    @abstractmethod
    def to_request(self, request_builder: RequestBuilder, model: Model) -> Request: ...

    @abstractmethod
    def reply(self, model: Model, model_name: str, deltas: list[Delta]) -> Json:
        """Builds the reply from one delta for each of the request's prompts."""


def _document_text(document: Any) -> Any:
    """Unwraps {"text": ...}, which Cohere's and Jina's clients may send in place of a string."""
    return document.get("text") if isinstance(document, dict) else document


class RerankBody(PoolingBody):
    query: str
    documents: list[Annotated[str, BeforeValidator(_document_text)]]
    max_tokens_per_doc: Integer = Field(0, ge=0, description="Cut each document to this many tokens.")
    top_n: Integer = Field(0, ge=0, description="0 returns all.")
    instruction: str | None = Field(None, description="What makes a document relevant, for Qwen3-Reranker.")

    def check_model(self, model: Model) -> None:
        if model.label_count > 1:
            message = f"This model has {model.label_count} labels, not one score. Use /classify."
            raise RequestError(message, "model")

    def to_request(self, request_builder: RequestBuilder, model: Model) -> Request:
        """Pairs the query with each document for a cross-encoder. Any other model embeds them all."""
        return request_builder.pooling(
            "classify" if model.label_count else "embed",
            self.documents,
            "documents",
            self.cache_salt,
            self.to_truncation(self.max_tokens_per_doc or None),
            query=self.query,
            instruction=self.instruction,
        )

    def reply(self, model: Model, model_name: str, deltas: list[Delta]) -> Json:
        if model.label_count:
            scores = [_probabilities(model, delta)[0] for delta in deltas]
        else:
            scores = _cosine_similarities(deltas) if deltas else []
        ranking = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = [
            {"index": index, "document": {"text": self.documents[index]}, "relevance_score": scores[index]}
            for index in ranking[: self.top_n or None]
        ]
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "model": model_name,
            "usage": input_usage(deltas),
            "results": results,
        }


class ClassifyBody(PoolingBody):
    input: Prompts

    def to_request(self, request_builder: RequestBuilder, model: Model) -> Request:
        return request_builder.pooling("classify", self.input, "input", self.cache_salt, self.to_truncation())

    def reply(self, model: Model, model_name: str, deltas: list[Delta]) -> Json:
        return {
            "id": f"classify-{secrets.token_hex(12)}",
            "object": "list",
            "created": int(time.time()),
            "model": model_name,
            "data": [_classification(model, delta) for delta in deltas],
            "usage": input_usage(deltas) | {"completion_tokens": 0},
        }


def input_usage(deltas: list[Delta]) -> Json:
    prompt_tokens = total_usage(deltas).prompt_tokens
    return {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}


def _classification(model: Model, delta: Delta) -> Json:
    probs = _probabilities(model, delta)
    labels = model.checkpoint.readout.labels
    best = probs.index(max(probs))
    label = labels[best] if best < len(labels) else f"LABEL_{best}"
    return {"index": delta.index, "label": label, "probs": probs, "num_classes": len(probs)}


def _probabilities(model: Model, delta: Delta) -> list[float]:
    """Applies the classifier's activation to its logits. A model's configuration may ask for none."""
    scores = np.asarray(delta.vector, np.float64)
    match model.checkpoint.readout.score_activation or ("sigmoid" if len(scores) == 1 else "softmax"):
        case "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        case "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores))
    return list(map(float, scores))


def _cosine_similarities(deltas: list[Delta]) -> list[float]:
    """Compares the first vector, which is the query's, with each of the others."""
    vectors = np.array([delta.vector for delta in deltas], np.float64)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return list(map(float, (vectors[1:] * vectors[0]).sum(axis=1)))
