"""Log-probabilities of the model's own distribution, before any temperature, penalty or mask."""

import math
from typing import NamedTuple

import numpy as np

from octavo.model.weights.types import Floats
from octavo.server.errors import RequestError

_LOWEST = -9999.0  # OpenAI's stand-in for a probability of zero, which JSON cannot spell as a logarithm


class Score(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in that place, likeliest first


def score(logits: Floats, token: int, alternatives: int) -> Score:
    best = int(logits.argmax())
    if not math.isfinite(peak := float(logits[best])):
        raise faulty_logits()
    normalizer = peak + math.log(np.exp(logits - peak).sum())

    def logprob(each: int) -> float:
        return max(float(logits[each]) - normalizer, _LOWEST)

    top = [best][:alternatives]
    if alternatives > 1:
        count = min(alternatives, len(logits))
        candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist()
    return Score(logprob(token), [(each, logprob(each)) for each in top])


def faulty_logits() -> RequestError:
    return RequestError("The model's logits are not finite. Its weights may be damaged.", status=500)
