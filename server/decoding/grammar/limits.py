"""The time and memory that a request's grammar may take."""

from typing import NamedTuple

TOKEN_SECONDS = 2  # of CPU time, which a private worker may spend on one token
SHARED_SECONDS = 0.25  # of CPU time, which the shared worker may spend on one message


class TimeDebt:
    """By how much a request's tokens have taken more than their share of a process that others use too."""

    def __init__(self, seconds_per_token: float, most_seconds: float) -> None:
        self._seconds_per_token = seconds_per_token
        self._most_seconds = most_seconds
        self._seconds = 0.0

    @property
    def is_too_high(self) -> bool:
        return self._seconds > self._most_seconds

    def add(self, seconds: float) -> None:
        self._seconds = max(0, self._seconds + seconds - self._seconds_per_token)


class Limits(NamedTuple):
    compile_seconds: float
    megabytes: int  # by which a worker may grow
