"""Tokens to bytes, one at a time, and bytes to text without ever splitting a character."""

import codecs
from collections.abc import Container

from octavo.model.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool, shown: Container[int] = ()) -> None:
        """`starts_text` says that the tokens begin a text, such as a chat reply, and do not continue one.

        Control tokens spell nothing, but for those in `shown`.
        """
        self._tokenizer, self._shown = tokenizer, shown
        self._strip_space = starts_text and tokenizer.adds_space_prefix

    def push(self, token: int) -> bytes:
        if token in self._tokenizer.control_tokens and token not in self._shown:
            return b""
        piece = self._tokenizer.token_bytes[token]
        if self._strip_space:
            piece, self._strip_space = piece.removeprefix(b" "), False
        return piece


def utf8_decoder() -> codecs.IncrementalDecoder:
    """Holds back the start of a character. What is not UTF-8, or is cut short at the end, becomes U+FFFD."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")
