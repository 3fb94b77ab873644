"""Tokens to text, one at a time, without ever splitting a character."""

import codecs

from octavo.model.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool) -> None:
        """`starts_text` says that the tokens begin a text, such as a chat reply, and do not continue one."""
        self._tokenizer = tokenizer
        self._strip_space = starts_text and tokenizer.adds_space_prefix
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        if token in self._tokenizer.control_tokens:
            return ""
        piece = self._tokenizer.token_bytes[token]
        if self._strip_space:
            piece, self._strip_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """U+FFFD, if the last character was cut short."""
        return self._utf8.decode(b"", final=True)
