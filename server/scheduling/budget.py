"""The token budget of chunked prefill: how many tokens a step may take.

It does the job of vLLM's `max_num_batched_tokens`, but follows from how long steps have been taking.
"""

from octavo.model.plan.batch import Chunk

_SECONDS_WHILE_DECODING = 0.1  # the pause that a prompt may put between the tokens of somebody's stream
_SECONDS_FOR_ONE_REQUEST = 0.04  # its part of that pause, if the streams are others'
_EFFICIENT_TOKENS = 64  # but it may have as much work as this, since less costs noticeably more for each
_SECONDS_OTHERWISE = 1.0  # how long a new request, or a cancellation, may have to wait
_FEWEST_PROMPT_TOKENS = 16  # with fewer, a step spends most of its time on reading the weights
_FIRST_GUESS = 1 / 128  # seconds for a token


class TokenBudget:
    """Turns the time that a step may take into tokens, at the measured speed."""

    def __init__(self, doubling_depth: float) -> None:
        """A token at `doubling_depth` costs twice what the first does, because of attention."""
        self._doubling_depth = doubling_depth
        self.is_offline = False  # nobody waits for any one token, as in a batch, so only throughput counts
        self._seconds_per_token: float | None = None  # at no depth
        self._last_step_seconds = 0.0

    def prompt_tokens(self, decodes: list[int], depth: int, *, is_hurried: bool = False) -> int:
        """Returns the tokens left for prompt chunks at some depth, beside decodes at these depths.

        A step that `is_hurried` keeps another model's streams waiting.
        """
        is_awaited = bool(decodes or is_hurried) and not self.is_offline
        seconds = _SECONDS_WHILE_DECODING if is_awaited else _SECONDS_OTHERWISE
        left = seconds / (self._seconds_per_token or _FIRST_GUESS) - sum(map(self._cost, decodes))
        return max(_FEWEST_PROMPT_TOKENS, int(left / self._cost(depth)))

    def request_tokens(self, depth: int) -> int:
        """Returns the most prompt tokens that one request may have in a step in which others decode."""
        seconds = _SECONDS_OTHERWISE if self.is_offline else _SECONDS_FOR_ONE_REQUEST
        shallow = max(_EFFICIENT_TOKENS, seconds / (self._seconds_per_token or _FIRST_GUESS))
        return max(_FEWEST_PROMPT_TOKENS, int(shallow / self._cost(depth)))

    def tower_seconds(self, *, is_hurried: bool) -> float:
        """Returns how long a vision tower may work before a step. It `is_hurried` if any stream waits.

        Otherwise it gets as long as the last step took, so that images and long prompts share the time.
        """
        longest = _SECONDS_WHILE_DECODING if is_hurried else _SECONDS_OTHERWISE
        return min(max(self._last_step_seconds, _SECONDS_WHILE_DECODING), longest)

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        """Updates the measured speed. A small step is bound by memory, and so says nothing of prefill."""
        self._last_step_seconds = seconds
        tokens = 0
        for chunk in chunks:  # a plain loop, since this runs between any two steps
            tokens += len(chunk.tokens)
        if tokens >= _FEWEST_PROMPT_TOKENS:
            sizes = [(len(chunk.tokens), chunk.start) for chunk in chunks]
            latest = seconds / sum(count * self._cost(start + count // 2) for count, start in sizes)
            self._seconds_per_token = (latest + (self._seconds_per_token or latest)) / 2

    def _cost(self, depth: int) -> float:
        return 1 + depth / self._doubling_depth
