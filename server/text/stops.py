"""Finds stop strings in text that arrives in pieces. The result does not depend on where the pieces end.

The search is over UTF-8 bytes, in which one string can occur in another only on character boundaries.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping


class StopChecker:
    """Passes a reply's text through, holds back what may begin a stop string, and ends at the first stop.

    Its time for each byte hardly depends on how many stop strings there are, or on how long they are.
    """

    def __init__(self, stops: Iterable[str], control_tokens: Mapping[int, str] | None = None) -> None:
        """`control_tokens` gives the text of the control tokens that occur in the stop strings.

        Such a stop string matches those tokens, which the detokenizer skips, as well as the plain text.
        """
        token_texts = control_tokens or {}
        self._placeholders = {token: _placeholder(token) for token in token_texts}
        longest_first = sorted(token_texts, key=lambda token: -len(token_texts[token]))
        self._variants: dict[bytes, str] = {}  # each stop string, by the bytes that match it
        for stop in filter(None, stops):
            with_placeholders = stop.encode()
            for token in longest_first:
                token_text = token_texts[token].encode()
                with_placeholders = with_placeholders.replace(token_text, self._placeholders[token])
            self._variants |= {stop.encode(): stop, with_placeholders: stop}
        # The stops are sorted. One that begins with another is left out, since the other would match first.
        self._stops: list[bytes] = []
        for variant in sorted(self._variants):
            if not self._stops or not variant.startswith(self._stops[-1]):
                self._stops.append(variant)
        self._max_length = max(map(len, self._stops), default=0)
        self._held_back = b""
        self.found = False
        self.match: str | None = None  # the stop string that was found

    def push(self, piece: bytes, skipped_token: int | None = None, *, final: bool = False) -> bytes:
        """Returns the text that is now known to come before any stop. The stop that starts first wins.

        `skipped_token` is a token that follows the piece and has no text, such as a control token.
        """
        if self.found:
            return b""
        if not self._stops:
            return piece
        text = self._held_back + piece
        if skipped_token is not None:
            text += self._placeholders.get(skipped_token, b"")
        start = 0
        while start < len(text):
            # In sorted order, only the stop just before `rest` can be a prefix of it, and if any stop
            # begins with `rest`, the one just after it does.
            rest = text[start : start + self._max_length]
            after = bisect_right(self._stops, rest)
            self.found = after > 0 and rest.startswith(self._stops[after - 1])
            is_partial_match = not final and after < len(self._stops) and self._stops[after].startswith(rest)
            if self.found:
                self.match = self._variants[self._stops[after - 1]]
            if self.found or is_partial_match:
                break
            start += 1
        self._held_back = text[start:]
        released = text[:start]
        if b"\xff" in released:
            for placeholder in self._placeholders.values():
                released = released.replace(placeholder, b"")
        return released


def _placeholder(token: int) -> bytes:
    """Makes the bytes that stand for a control token in the text being searched.

    They cannot be mistaken for text, since UTF-8 has no byte from 0xF8 on. Only the first of them is 0xFF.
    """
    return b"\xff" + bytes(0xF8 + (token >> shift & 3) for shift in range(0, 24, 2))
