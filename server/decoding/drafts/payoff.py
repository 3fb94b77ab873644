"""Decides how many tokens a draft model guesses, from what guesses have been costing and yielding.

A guess pays if the time that it is expected to save exceeds a step of the draft model plus one more row in
the step that verifies it. None of this changes a token, so it may depend on the clock.
"""

from bisect import bisect_right

_CONFIDENCES = (0.15, 0.3, 0.5, 0.7, 0.9)  # the bounds between buckets of the draft model's own probability
_PRIOR_ACCEPTANCE_RATES = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95)
_PRIOR_ROW_COST = 0.2  # of a step with one row
_FORGETTING = 0.002  # of how far a count of rows seems to exceed its prior cost, in each step
_SLOW = 0.05  # learning rates
_MEDIUM = 0.1
_FAST = 0.25


class Payoff:
    def __init__(self, most_rows: int) -> None:
        self._rates = list(_PRIOR_ACCEPTANCE_RATES)
        self._mean_rate = 0.7
        # A step takes the scale, which follows depth and load, times the relative cost of its rows.
        self._scale = 0.0
        self._prior_row_costs = [1 + _PRIOR_ROW_COST * (rows - 1) for rows in range(most_rows + 1)]
        self._row_costs = list(self._prior_row_costs)
        self._times_seen = [0] * (most_rows + 1)  # each count of rows
        self._draft_seconds = 0.0
        # Fading sums over the latest steps: their cost with the draft model's, and the tokens that they gave.
        self._recent_cost = 1.0
        self._recent_tokens = 1.0

    def acceptance(self, confidence: float) -> float:
        """Estimates the chance that a guess is right, if those before it are."""
        return self._rates[bisect_right(_CONFIDENCES, confidence)]

    def is_worth_guessing(self, chance: float, rows: int, sequences: int) -> bool:
        """`chance` is that the draft so far is right, and `rows` are those of the step so far."""
        cost = self._draft_seconds + self._row_seconds(rows)
        return chance * self._mean_rate * self._token_seconds(sequences) > cost

    def is_worth_verifying(self, chance: float, rows: int, sequences: int) -> bool:
        """The same for a guess that has been made, and that `chance` includes."""
        return chance * self._token_seconds(sequences) > self._row_seconds(rows)

    def record_guess(self, confidence: float, is_right: bool) -> None:
        bucket = bisect_right(_CONFIDENCES, confidence)
        self._rates[bucket] += _SLOW * (is_right - self._rates[bucket])
        self._mean_rate += _SLOW * (is_right - self._mean_rate)

    def record_accepted(self, tokens: int) -> None:
        """Counts the tokens that a step gave a sequence beyond its first."""
        self._recent_tokens += tokens

    def record_draft_step(self, seconds: float) -> None:
        self._draft_seconds = _toward(self._draft_seconds, seconds, _FAST)
        if self._scale:
            self._recent_cost += self._draft_seconds / self._scale

    def record_step(self, rows: int, sequences: int, seconds: float) -> None:
        # A count of rows that seems dear is avoided, so nothing else would correct one unlucky time.
        for count, prior in enumerate(self._prior_row_costs):
            self._row_costs[count] -= _FORGETTING * max(0.0, self._row_costs[count] - prior)
        if rows > 1 and self._scale:
            # The prior may be far out, and the scale would soon hide that, so the first times count most.
            self._times_seen[rows] += 1
            rate = max(_MEDIUM, 1 / (self._times_seen[rows] + 0.5))
            self._row_costs[rows] = _toward(self._row_costs[rows], seconds / self._scale, rate)
        self._scale = _toward(self._scale, seconds / self._row_costs[rows], _FAST)
        self._recent_cost = (1 - _MEDIUM) * self._recent_cost + self._row_costs[rows]
        self._recent_tokens = (1 - _MEDIUM) * self._recent_tokens + sequences

    def _token_seconds(self, sequences: int) -> float:
        """What a right guess saves: the time of a token, which a later draft could also have given."""
        undrafted = self._row_costs[sequences] / sequences
        return self._scale * min(undrafted, self._recent_cost / self._recent_tokens)

    def _row_seconds(self, rows: int) -> float:
        """What one more row adds. A tile's first row costs most, so it is averaged with the next."""
        later = min(rows + 2, len(self._row_costs) - 1)
        return self._scale * max(0.0, self._row_costs[later] - self._row_costs[rows]) / (later - rows)


def _toward(estimate: float, sample: float, rate: float) -> float:
    """Updates a mean of times. One that was held up by something else counts only as twice the usual."""
    return estimate + rate * (min(sample, 2 * estimate) - estimate) if estimate else sample
