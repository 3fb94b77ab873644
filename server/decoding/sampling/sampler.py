"""Picks one sequence's tokens. It sees nothing of other sequences, so they cannot change what it picks."""

import math
import random
from collections.abc import Collection

from octavo.model.backends.softmax import Softmax
from octavo.model.weights.types import Floats
from octavo.server.decoding.grammar.matcher import Matcher
from octavo.server.decoding.sampling import distribution
from octavo.server.decoding.sampling.logprobs import faulty_logits
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.decoding.sampling.penalties import Penalties

_GREEDY_BELOW = 1e-5  # of the temperature, whose inverse would soon overflow


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        sample: int,
        prompt: list[int],
        softmax: Softmax,
        end_tokens: Collection[int] = (),
        matcher: Matcher | None = None,
    ) -> None:
        """`sample` tells apart the choices of one prompt, which share a seed."""
        self._params, self._penalties = params, Penalties(params, prompt)
        # Python promises that this generator's numbers stay the same in later versions. NumPy does not.
        self._random = random.Random(None if params.seed is None else f"{params.seed}:{sample}")
        self._softmax, self._end_tokens, self._count = softmax, end_tokens, 0
        self._matcher = matcher

    def sample(self, logits: Floats) -> int:
        """Overwrites `logits`. The token counts as emitted, but the caller advances the matcher."""
        if self._params.logit_bias:
            tokens, biases = self._params.bias_arrays
            logits[tokens] += biases
        self._penalties.apply(logits)
        if self._count < self._params.min_tokens:
            logits[list(self._end_tokens)] = -math.inf
        if self._matcher:
            self._matcher.mask(logits)
        token = self._draw(logits)
        self._count += 1
        self._penalties.record(token)
        return token

    def _draw(self, logits: Floats) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(peak := logits.item(best)):
            raise faulty_logits()
        if self._params.temperature < _GREEDY_BELOW:
            return best
        return distribution.pick(logits, peak, self._params, self._random.random, self._softmax)
