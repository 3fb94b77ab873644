"""Picks one sequence's tokens. It sees nothing of other sequences, so they cannot change what it picks."""

import math
import random

import numpy as np

from octavo.model.quant import Floats
from octavo.server.decoding import distribution
from octavo.server.decoding.params import SamplingParams
from octavo.server.errors import RequestError

_GREEDY_BELOW = 1e-5  # of the temperature, whose inverse would soon overflow


class Sampler:
    def __init__(self, params: SamplingParams, sample: int) -> None:
        """`sample` tells apart the choices of one prompt, which share a seed."""
        self._params = params
        # Python promises that this generator's numbers stay the same in later versions. NumPy does not.
        self._random = random.Random(None if params.seed is None else f"{params.seed}:{sample}")
        self._biased = np.array(list(params.logit_bias), np.intp)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)

    def sample(self, logits: Floats) -> int:
        """Overwrites `logits`."""
        if len(self._biased):
            logits[self._biased] += self._biases
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(peak := logits[best]):
            raise RequestError("The model's logits are not finite. Its weights may be damaged.", status=500)
        if self._params.temperature < _GREEDY_BELOW:
            return best
        logits -= peak
        logits *= 1 / min(self._params.temperature, 1e30)
        weights = np.exp(logits, out=logits)
        kept = distribution.truncate(weights, self._params)
        if kept is None:
            return distribution.draw(weights, self._random.random())
        return int(kept[distribution.draw(weights[kept], self._random.random())])
