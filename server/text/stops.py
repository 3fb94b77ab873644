"""Finds stop strings in text that arrives in pieces. The result does not depend on where the pieces end."""

from collections.abc import Iterable


class StopFinder:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found = False

    def push(self, piece: str, *, final: bool = False) -> str:
        """The text that is now known to come before any stop. The stop that starts first wins."""
        if not self._stops:
            return piece
        text = self._held + piece
        whole = min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)
        partial = len(text) if final else min(start_of_partial(text, stop) for stop in self._stops)
        if whole is not None and whole <= partial:
            self.found = True
            return text[:whole]
        self._held = text[partial:]
        return text[:partial]


def start_of_partial(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` starts; `len(text)` if there is none."""
    at = max(0, len(text) - len(marker) + 1)
    while (at := text.find(marker[0], at)) >= 0:
        if marker.startswith(text[at:]):
            return at
        at += 1
    return len(text)
