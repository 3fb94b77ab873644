"""Aligns tokens' log-probabilities with the text that is sent, which may lag behind the tokens."""

from collections import deque

from octavo.server.decoding.sampling.logprobs import Logprobs
from octavo.server.engine.request import TokenLogprob
from octavo.server.text.detokenizer import utf8_decoder


class LogprobAligner:
    def __init__(self) -> None:
        self._entries: deque[tuple[int, TokenLogprob]] = deque()  # each with where its bytes start
        self._utf8 = utf8_decoder()
        self._bytes = 0
        self._characters = 0

    def add(self, token: int, piece: bytes, score: Logprobs | None, *, ends: bool = False) -> None:
        """Queues a token's entry. `ends` says that no text follows."""
        unfinished, _ = self._utf8.getstate()
        offset = self._characters
        # The start of a character that this token does not continue is U+FFFD in the text, ahead of it.
        if unfinished and piece:
            offset += len((unfinished + piece[:1]).decode(errors="replace")) - 1
        elif unfinished and ends:
            offset += len(unfinished.decode(errors="replace"))
        self._entries.append((self._bytes, TokenLogprob(token, piece, offset, score)))
        self._bytes += len(piece)
        self._characters += len(self._utf8.decode(piece))

    def start_reply(self, characters: int) -> None:
        """Ends an echo of this many characters. The reply cannot complete one that the prompt left cut."""
        self._characters = characters
        self._utf8.reset()

    def take_all(self) -> list[TokenLogprob]:
        """Takes a completion's entries. Evaluation harnesses count on one for every token, even the last."""
        return [self._entries.popleft()[1] for _ in range(len(self._entries))]

    def take_within(self, start: int, end: int, *, final: bool) -> list[TokenLogprob]:
        """Takes a chat's entries, whose bytes join to exactly its content.

        So far, that is the reply's bytes from `start` to `end`. A token that reaches past the end waits, and
        is cut there if no more content comes.
        """
        taken = []
        while self._entries and (final or self._entries[0][0] + len(self._entries[0][1].piece) <= end):
            at, entry = self._entries.popleft()
            if piece := entry.piece[max(0, start - at) : max(0, end - at)]:
                taken.append(entry._replace(piece=piece))
        return taken
