"""Speculative decoding by n-gram prompt lookup: proposes draft tokens with no draft model.

A reply often copies from the prompt, from itself, or from the request's `prediction`. So when its last few
tokens have occurred before, the tokens that followed them there are the draft. The engine verifies drafts,
so they change only how many tokens a step yields, and never which.

On a CPU a draft token costs about half a step. The drafter therefore tracks its acceptance rate, also over
guesses that it did not propose, and proposes only drafts that are likely to be accepted.
"""

from bisect import bisect_right

_NGRAM_SIZES = (2, 4, 8, 16)
# For each size, how often such a match predicts the next token, until this reply has shown otherwise.
_PRIOR_ACCEPTANCE_RATES = (0.3, 0.56, 0.83, 0.95)
_LEARNING_RATE = 0.1
_MIN_ACCEPTANCE = 0.55  # the chance of being accepted that the last token of a draft must have
_DRAFT_LENGTHS = (7, 3, 1)  # with the token before them, these fill the matmul's tiles
_CODE_POINTS = 0x110000


class NgramProposer:
    """The n-gram proposer for one sequence."""

    def __init__(self, prompt: list[int], prediction: list[int]) -> None:
        # Each token is stored as one character, so that `str.find` can search for n-grams. No vocabulary
        # comes near the last code point, and a token beyond it would only be guessed wrongly.
        self._history = "".join([chr(token % _CODE_POINTS) for token in prediction + prompt])
        self._acceptance_rates = list(_PRIOR_ACCEPTANCE_RATES)
        # Where in the history the guess for the next token is, or was when the last match broke.
        self._draft_start = 0
        # How many of the latest tokens match those before `_draft_start`. A prediction is trusted at first.
        self._match_length = _NGRAM_SIZES[-1] if prediction else 0

    def record(self, token: int) -> None:
        """Appends a generated token, learns from whether it was the guess, and finds a new match if not."""
        self._history += chr(token % _CODE_POINTS)
        if self._match_length:
            is_hit = self._history[self._draft_start] == self._history[-1]
            bucket = self._bucket()
            self._acceptance_rates[bucket] += _LEARNING_RATE * (is_hit - self._acceptance_rates[bucket])
            if is_hit:
                self._draft_start += 1
                self._match_length += 1
                return
        self._find_match()

    def propose(self) -> list[int]:
        """Returns the longest draft that is likely to be accepted in full, which may be empty."""
        if not self._match_length:
            return []
        rate = self._acceptance_rates[self._bucket()]
        length = next((length for length in _DRAFT_LENGTHS if rate**length >= _MIN_ACCEPTANCE), 0)
        return list(map(ord, self._history[self._draft_start : self._draft_start + length]))

    def _bucket(self) -> int:
        """Returns the index of the largest n-gram size that the current match reaches."""
        return bisect_right(_NGRAM_SIZES, self._match_length) - 1

    def _find_match(self) -> None:
        """Looks up the longest n-gram that ends the history and has occurred before.

        After an edit, a copy usually goes on nearby. So the first match from where the last one broke is
        preferred, and otherwise the latest.
        """
        history = self._history
        broke_at = self._draft_start
        self._match_length = 0
        for size in _NGRAM_SIZES:
            ngram = history[-size:]
            start = history.find(ngram, max(0, broke_at - size), -1)
            if start < 0:
                start = history.rfind(ngram, 0, -1)
            if start < 0:
                return
            self._draft_start = start + size
            self._match_length = size
