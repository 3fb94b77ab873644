"""The time and memory that a request's grammar may take."""

from typing import NamedTuple

TOKEN_SECONDS = 2  # of CPU time, which a private worker may spend on one token
_FAIR_SECONDS = 0.003  # of CPU time for each token, in a process that other requests use too
SHARED_SECONDS = 0.25  # by which a request may exceed that in all, before it is sent away


class TimeDebt:
    """By how much a request's tokens have taken more than their fair share of time."""

    def __init__(self) -> None:
        self._seconds = 0.0

    @property
    def is_too_high(self) -> bool:
        return self._seconds > SHARED_SECONDS

    def add(self, seconds: float) -> None:
        self._seconds = max(0, self._seconds + seconds - _FAIR_SECONDS)


class Limits(NamedTuple):
    compile_seconds: float
    megabytes: int  # by which a worker may grow
