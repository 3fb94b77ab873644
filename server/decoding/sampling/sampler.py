"""The sampler: runs the logits processors for one sequence, and then picks its next token."""

import math
import random
from collections.abc import Collection
from copy import copy

from octavo.model.backends.sampling import Softmax
from octavo.model.weights.types import Floats
from octavo.server.decoding.grammar.matcher import Matcher
from octavo.server.decoding.sampling.distribution import sample_token
from octavo.server.decoding.sampling.logprobs import non_finite_logits_error
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.decoding.sampling.penalties import Penalties

_MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy, since the inverse would soon overflow


class Sampler:
    """Samples one sequence's tokens. It sees nothing of other sequences, so they cannot change its picks.

    The order is logit_bias, the penalties, min_tokens and the grammar's mask. Then comes either the greedy
    token, or temperature, top_k, top_p, min_p, typical_p and a random draw.
    """

    def __init__(
        self,
        params: SamplingParams,
        sample_index: int,
        prompt: list[int],
        softmax: Softmax,
        end_tokens: Collection[int] = (),
        matcher: Matcher | None = None,
    ) -> None:
        """`sample_index` tells apart the `n` choices of one prompt, which share a seed."""
        self._params = params
        self._penalties = Penalties(params, prompt)
        # Python promises that this generator's numbers stay the same in later versions. NumPy does not.
        self._random = random.Random(None if params.seed is None else f"{params.seed}:{sample_index}")
        self._softmax = softmax
        self._end_tokens = end_tokens
        self._matcher = matcher
        self._num_output_tokens = 0

    def sample(self, logits: Floats, forced: int | None = None) -> int:
        """Picks the next token from one row of logits, which it overwrites, unless a token is `forced`.

        The token counts as output from now on, but it is the caller that advances the grammar's matcher.
        """
        if self._params.logit_bias:
            tokens, biases = self._params.bias_arrays
            logits[tokens] += biases
        self._penalties.apply(logits)
        if self._num_output_tokens < self._params.min_tokens:
            logits[list(self._end_tokens)] = -math.inf
        if self._matcher:
            self._matcher.mask(logits)
        token = self._pick_token(logits) if forced is None else forced
        self._num_output_tokens += 1
        self._penalties.record(token)
        return token

    def guesser(self, softmax: Softmax) -> "Guesser":
        """Makes a guesser of the next tokens. That changes nothing about which this sampler picks."""
        return Guesser(self._params, copy(self._random), softmax)

    def _pick_token(self, logits: Floats) -> int:
        greedy_token = int(logits.argmax())  # or the first NaN
        max_logit = logits.item(greedy_token)
        if not math.isfinite(max_logit):
            raise non_finite_logits_error()
        if self._params.temperature < _MIN_TEMPERATURE:
            return greedy_token
        return sample_token(logits, max_logit, self._params, self._random.random, self._softmax)


class Guesser:
    """Samples from a draft model's logits with the random numbers that the real sampler will use.

    Where the two models' distributions are alike, so are their tokens. It applies no penalty or grammar.
    """

    def __init__(self, params: SamplingParams, generator: random.Random, softmax: Softmax) -> None:
        self._params = params
        self._random = generator
        self._softmax = softmax

    def guess(self, logits: Floats) -> tuple[int, float]:
        """Returns a token and its probability, which is 0 if the logits are faulty. It overwrites them."""
        token = int(logits.argmax())
        max_logit = logits.item(token)
        if not math.isfinite(max_logit):
            return token, 0.0
        if self._params.temperature < _MIN_TEMPERATURE:
            return token, 1 / float(self._softmax.exponentiate(logits, max_logit, 1).sum())
        token = sample_token(logits, max_logit, self._params, self._random.random, self._softmax)
        return token, logits.item(token) / float(logits.sum())  # which are probabilities by now
