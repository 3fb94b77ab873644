"""Computes logprobs and top_logprobs from the raw logits, before any temperature, penalty or grammar mask."""

import math
from typing import NamedTuple

import numpy as np

from octavo.model.weights.types import Floats
from octavo.server.errors import RequestError

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for a probability of zero, since JSON has no -inf


class Logprobs(NamedTuple):
    """One token's log-probability, and the top log-probabilities at its position."""

    logprob: float
    top: list[tuple[int, float]]  # (token, logprob), likeliest first


def compute_logprobs(logits: Floats, token: int, num_top: int) -> Logprobs:
    """Takes the log-softmax of one row of logits at `token`, and at the `num_top` likeliest tokens."""
    best = int(logits.argmax())
    max_logit = float(logits[best])
    if not math.isfinite(max_logit):
        raise non_finite_logits_error()
    logsumexp = max_logit + math.log(np.exp(logits - max_logit).sum())

    def logprob(token_id: int) -> float:
        return max(float(logits[token_id]) - logsumexp, _MIN_LOGPROB)

    if num_top > 1:
        count = min(num_top, len(logits))
        candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist()
    else:
        top = [best] if num_top == 1 else []
    return Logprobs(logprob(token), [(token_id, logprob(token_id)) for token_id in top])


def non_finite_logits_error() -> RequestError:
    """Makes the error for logits that are NaN or infinite."""
    return RequestError("The model's logits are not finite. Its weights may be damaged.", status=500)
