"""The body and the reply of /v1/embeddings."""

import base64
from typing import Literal

from pydantic import Field

from octavo.model.loader import Model
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.pooling import check_dimensions, embedding
from octavo.server.engine.request import Delta, Request
from octavo.server.protocol.fields import Prompts
from octavo.server.protocol.pooling import PoolingBody, input_usage
from octavo.server.protocol.replies import Json
from octavo.server.runtime.request_builder import RequestBuilder


class EmbeddingsBody(PoolingBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1, description="Keep this many of the first elements.")

    def check_model(self, model: Model) -> None:
        check_dimensions(model, self.dimensions)

    def to_request(self, request_builder: RequestBuilder, model: Model) -> Request:
        return request_builder.pooling("embed", self.input, "input", self.cache_salt, self.to_truncation())

    def reply(self, model: Model, model_name: str, deltas: list[Delta]) -> Json:
        return {
            "object": "list",
            "model": model_name,
            "data": (self._entry(model, delta) for delta in deltas),
            "usage": input_usage(deltas),
        }

    def _entry(self, model: Model, delta: Delta) -> Json:
        vector = embedding(model, delta, self.dimensions)
        is_base64 = self.encoding_format == "base64"
        encoded = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
        return {"object": "embedding", "index": delta.index, "embedding": encoded}
