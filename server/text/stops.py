"""Finds stop strings in text that arrives in pieces. The result does not depend on where the pieces end.

The text is UTF-8, in which one string can occur in another only on the boundaries of characters.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping


class StopFinder:
    """Its time for a byte hardly depends on how many stops there are, or on how long they are."""

    def __init__(self, stops: Iterable[str], control_tokens: Mapping[int, str] | None = None) -> None:
        """A stop that spells some of the `control_tokens` matches those tokens, as well as the plain text."""
        spellings = control_tokens or {}
        self._marks = {token: _mark(token) for token in spellings}
        variants = set()
        for stop in filter(None, stops):
            marked = stop.encode()
            for token in sorted(spellings, key=lambda token: -len(spellings[token])):
                marked = marked.replace(spellings[token].encode(), self._marks[token])
            variants |= {stop.encode(), marked}
        # Sorted, and without any that begins with another, which would always match first.
        self._stops: list[bytes] = []
        for variant in sorted(variants):
            if not self._stops or not variant.startswith(self._stops[-1]):
                self._stops.append(variant)
        self._longest = max(map(len, self._stops), default=0)
        self._held = b""
        self.found = False

    def push(self, piece: bytes, unspelt_token: int | None = None, *, final: bool = False) -> bytes:
        """Returns the text that is now known to come before any stop. The stop that starts first wins.

        `unspelt_token` follows the piece, and is no part of the text.
        """
        if not self._stops or self.found:
            return b"" if self.found else piece
        text = self._held + piece + (b"" if unspelt_token is None else self._marks.get(unspelt_token, b""))
        at = 0
        while at < len(text):
            # Only its neighbours in sorted order can be a start of the rest, or can start with the rest.
            rest = text[at : at + self._longest]
            place = bisect_right(self._stops, rest)
            self.found = place > 0 and rest.startswith(self._stops[place - 1])
            may_grow = not final and place < len(self._stops) and self._stops[place].startswith(rest)
            if self.found or may_grow:
                break
            at += 1
        self._held = text[at:]
        released = text[:at]
        for mark in self._marks.values() if b"\xff" in released else ():
            released = released.replace(mark, b"")
        return released


def _mark(token: int) -> bytes:
    """Stands for a token in the text. UTF-8 has no byte from 0xF8 on, and only a mark's first is 0xFF."""
    return b"\xff" + bytes(0xF8 + (token >> shift & 3) for shift in range(0, 24, 2))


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
