"""The incremental detokenizer: tokens to bytes, one at a time, and bytes to text in whole characters."""

import codecs
from collections.abc import Container

from octavo.model.tokenizer import Tokenizer


class Detokenizer:
    """Turns one reply's tokens into bytes. A token may end inside a character, so use `utf8_decoder` next."""

    def __init__(
        self, tokenizer: Tokenizer, *, starts_text: bool, visible_tokens: Container[int] = ()
    ) -> None:
        """`starts_text` says that the tokens begin a text, such as a chat reply, and do not continue one.

        Control tokens are skipped, as with `skip_special_tokens`, except for those in `visible_tokens`.
        """
        self._tokenizer = tokenizer
        self._shown = visible_tokens
        self._strips_leading_space = starts_text and tokenizer.adds_space_prefix

    def push(self, token: int) -> bytes:
        """Returns the bytes that the next token adds to the text."""
        if token in self._tokenizer.control_tokens and token not in self._shown:
            return b""
        piece = self._tokenizer.token_bytes[token]
        if self._strips_leading_space:
            piece = piece.removeprefix(b" ")
            self._strips_leading_space = False
        return piece


def utf8_decoder() -> codecs.IncrementalDecoder:
    """Makes a decoder that holds back an incomplete character until the rest of it arrives.

    Bytes that are not UTF-8, or that are still incomplete at the end, become U+FFFD.
    """
    return codecs.getincrementaldecoder("utf-8")(errors="replace")
