"""Pools one input's rows into a vector: an embedding, or a classifier's logits."""

import numpy as np

from octavo.model.loader import Model
from octavo.model.weights.types import Floats
from octavo.server.decoding.sampling.logprobs import non_finite_logits_error
from octavo.server.engine.request import Delta, Request, Usage
from octavo.server.errors import RequestError
from octavo.server.scheduling.sequence import Sequence


class Pooling:
    def __init__(self, request: Request, index: int) -> None:
        self.request = request
        self._index = index
        first = None if request.pooling == "last" else 0
        self.sequence = Sequence(
            request.prompts[index], logits_start=first, salt=request.params.cache_salt, group=request
        )
        self.sequence.second_text = request.second_texts[index] if request.second_texts else None
        self._total = np.zeros(1)
        self._count = 0

    def advance(self, rows: Floats) -> Delta:
        """Adds a step's rows one after another, so that the sum does not depend on where a step ended."""
        if self.request.pooling == "mean" or not self._count:
            wanted = rows if self.request.pooling == "mean" else rows[:1]
            terms = np.vstack([self._total, wanted]) if self._count else wanted
            self._total = terms.sum(axis=0, dtype=np.float64)  # NumPy sums pairwise only along a row
            self._count += len(wanted)
        if self.sequence.num_uncomputed:
            return Delta(self._index)
        vector = (self._total / self._count).astype(np.float32)
        if self.request.head:
            vector = self.request.head(vector)
        if not (np.isfinite(self._total).all() and np.isfinite(vector).all()):
            raise non_finite_logits_error()
        usage = Usage(len(self.sequence.tokens), self.sequence.cached_tokens or 0)
        return Delta(self._index, finish_reason="stop", usage=usage, vector=vector)


def check_dimensions(model: Model, dimensions: int | None) -> None:
    if dimensions is not None and not 1 <= dimensions <= model.plan.embedding_width:
        raise RequestError(
            f"dimensions must be at least 1, and at most {model.plan.embedding_width} for this model.",
            "dimensions",
        )


def embedding(model: Model, delta: Delta, dimensions: int | None) -> Floats:
    """Cuts a pooled vector to `dimensions`, and normalizes it if the model asks for that."""
    vector: Floats = np.asarray(delta.vector, "<f4")[:dimensions]
    if model.checkpoint.readout.normalized:
        vector = vector / max(np.linalg.norm(vector), np.float32(1e-12))
    return vector
