"""Finds stop strings in text that arrives in pieces. The result does not depend on where the pieces end.

The text is UTF-8, in which one string can occur in another only on the boundaries of characters.
"""

from collections.abc import Iterable


class StopFinder:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop.encode() for stop in stops if stop]
        self._held = b""
        self.found = False

    def push(self, piece: bytes, *, final: bool = False) -> bytes:
        """The text that is now known to come before any stop. The stop that starts first wins."""
        if not self._stops or self.found:
            return b"" if self.found else piece
        text = self._held + piece
        whole = first_of(self._stops, text)
        partial = len(text) if final else start_of_partial(self._stops, text)
        if whole is not None and whole <= partial:
            self.found = True
            return text[:whole]
        self._held = text[partial:]
        return text[:partial]


def first_of(markers: Iterable[bytes], text: bytes) -> int | None:
    return min((at for marker in markers if (at := text.find(marker)) >= 0), default=None)


def start_of_partial(markers: Iterable[bytes], text: bytes) -> int:
    """Where the longest end of `text` that could grow into a marker starts; `len(text)` if there is none."""
    earliest = len(text)
    for marker in markers:
        at = max(0, len(text) - len(marker) + 1)
        while (at := text.find(marker[0], at, earliest)) >= 0:
            if marker.startswith(text[at:]):
                earliest = at
            at += 1
    return earliest
