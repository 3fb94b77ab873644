"""Guesses a reply's next tokens from text that it may be copying: the prompt, itself, or a prediction.

A guess changes only how many tokens a step yields, never which. On a CPU a drafted token costs about half a
step, so the drafter keeps score of its guesses, also of those it did not offer, and offers only likely ones.
"""

from bisect import bisect_right

# How far a match reaches back, and how often such a match goes on before this reply has shown otherwise.
_MATCH_LENGTHS, _PRIORS = (2, 4, 8, 16), (0.3, 0.56, 0.83, 0.95)
_CHARACTERS = 0x110000
_LEARNING_RATE = 0.1
_WORTHWHILE = 0.55  # the chance that the last token of a draft must have
_SIZES = (7, 3, 1)  # with the token before them, these fill the matmul's tiles


class Drafter:
    def __init__(self, prompt: list[int], prediction: list[int]) -> None:
        # A token is one character, so that the string's own search finds n-grams. No vocabulary comes near
        # the last character, and a token beyond it would only be guessed wrongly.
        self._text = "".join([chr(token % _CHARACTERS) for token in prediction + prompt])
        self._chances = list(_PRIORS)
        self._next = 0  # where the guess for the next token is, or was when the last match broke
        self._matched = _MATCH_LENGTHS[-1] if prediction else 0

    def record(self, token: int) -> None:
        self._text += chr(token % _CHARACTERS)
        if self._matched:
            is_right, level = self._text[self._next] == self._text[-1], self._level()
            self._chances[level] += _LEARNING_RATE * (is_right - self._chances[level])
            if is_right:
                self._next, self._matched = self._next + 1, self._matched + 1
                return
        self._search()

    def propose(self) -> list[int]:
        if not self._matched:
            return []
        chance = self._chances[self._level()]
        size = next((size for size in _SIZES if chance**size >= _WORTHWHILE), 0)
        return list(map(ord, self._text[self._next : self._next + size]))

    def _level(self) -> int:
        return bisect_right(_MATCH_LENGTHS, self._matched) - 1

    def _search(self) -> None:
        """For the longest end of the text that has occurred before. After an edit, a copy goes on nearby."""
        text, near, self._matched = self._text, self._next, 0
        for length in _MATCH_LENGTHS:
            end = text[-length:]
            at = text.find(end, max(0, near - length), -1)
            if at < 0 and (at := text.rfind(end, 0, -1)) < 0:
                return
            self._next, self._matched = at + length, length
