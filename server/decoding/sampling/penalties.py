"""The repetition, presence and frequency penalties, which lower the logits of tokens that have occurred."""

import numpy as np

from octavo.model.weights.types import Floats
from octavo.server.decoding.sampling.params import SamplingParams


class _TokenCounts:
    """Counts tokens in two parallel arrays, so that a step runs no Python loop over the tokens seen."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, counts = np.unique(np.array(tokens, np.intp), return_counts=True)
        self.counts = counts.astype(np.float32)

    def add(self, token: int) -> None:
        indices = np.flatnonzero(self.tokens == token)
        if len(indices):
            self.counts[indices] += 1
        else:
            self.tokens = np.append(self.tokens, token)
            self.counts = np.append(self.counts, np.float32(1))


class Penalties:
    """Applies one sequence's penalties.

    `repetition_penalty` counts the prompt and the output, as in transformers. `presence_penalty` and
    `frequency_penalty` count only the output.
    """

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        self._params = params
        # Each is None if its penalties are off.
        self._prompt_and_output = _TokenCounts(prompt) if params.repetition_penalty != 1 else None
        self._output = _TokenCounts([]) if params.presence_penalty or params.frequency_penalty else None

    def apply(self, logits: Floats) -> None:
        """Penalizes one row of logits, in place."""
        params = self._params
        if self._prompt_and_output:
            tokens = self._prompt_and_output.tokens
            seen_logits = logits[tokens]
            factor = params.repetition_penalty
            logits[tokens] = np.where(seen_logits > 0, seen_logits / factor, seen_logits * factor)
        if self._output:
            penalty = params.presence_penalty + params.frequency_penalty * self._output.counts
            logits[self._output.tokens] -= penalty

    def record(self, token: int) -> None:
        """Counts a token of the output."""
        for counts in (self._prompt_and_output, self._output):
            if counts:
                counts.add(token)
