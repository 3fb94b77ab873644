"""How many tokens a step may take, from how long steps have been taking."""

_SECONDS_WHILE_DECODING = 0.1  # the pause that a prompt may put between the tokens of somebody's stream
_SECONDS_OTHERWISE = 1.0  # how long a new request, or a cancellation, may have to wait
_FEWEST_PROMPT_TOKENS = 16  # with fewer, a step spends most of its time on reading the weights
_FIRST_GUESS = 1 / 128  # seconds for a token


class Budget:
    def __init__(self) -> None:
        self._seconds_per_token: float | None = None

    def prompt_tokens(self, decodes: int) -> int:
        """What is left for prompt chunks in a step with this many decodes."""
        seconds = _SECONDS_WHILE_DECODING if decodes else _SECONDS_OTHERWISE
        tokens = int(seconds / (self._seconds_per_token or _FIRST_GUESS))
        return max(_FEWEST_PROMPT_TOKENS, tokens - decodes)

    def record(self, tokens: int, seconds: float) -> None:
        if tokens >= _FEWEST_PROMPT_TOKENS:
            latest = seconds / tokens
            self._seconds_per_token = (latest + (self._seconds_per_token or latest)) / 2
