"""A model's tokens as llguidance sees them."""

import re
from collections.abc import Mapping
from functools import lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from octavo.model.tokenizer import Tokenizer

_LONGEST_REMEMBERED = 64  # bytes of forced text, such as a key, which comes again and again


class Vocabulary:
    r"""The model's tokens, followed by aliases for those that spell JSON's escape `\/`.

    llguidance has no way to allow that escape, but it allows `\u002f`, which means the same. So a token that
    holds or completes `\/` has an alias that is spelt with the other, and may come wherever its alias may.
    """

    def __init__(self, tokenizer: Tokenizer, markers: Mapping[str, int]) -> None:
        """`markers` are control tokens that a grammar takes for the text that they spell."""
        self.pieces = tokenizer.token_bytes
        special = (tokenizer.control_tokens - set(markers.values())) | tokenizer.end_tokens
        pieces = list(self.pieces)
        # Token -> alias, by whether the text before the token ends in a backslash that starts an escape.
        self.aliases: dict[bool, dict[int, int]] = {False: {}, True: {}}
        for token, piece in enumerate(self.pieces):
            for in_escape in (False, True) if b"/" in piece and token not in special else ():
                if (respelt := _with_slashes_respelt(piece, in_escape)) != piece:
                    self.aliases[in_escape][token] = len(pieces)
                    pieces.append(respelt)
        wrapped = _WrappedTokenizer(tokenizer, markers, pieces, [t for t in special if t < len(self.pieces)])
        self.llguidance = LLTokenizer(TokenizerWrapper(wrapped), eos_token=sorted(tokenizer.end_tokens))


def _with_slashes_respelt(piece: bytes, in_escape: bool) -> bytes:
    text = b"\\" + piece if in_escape else piece
    respelt = re.sub(rb"\\.", lambda escape: rb"\u002f" if escape[0] == rb"\/" else escape[0], text)
    return respelt[1:] if in_escape else respelt


class _WrappedTokenizer:
    """Has the attributes that `TokenizerWrapper` reads."""

    def __init__(
        self, tokenizer: Tokenizer, markers: Mapping[str, int], pieces: list[bytes], special: list[int]
    ) -> None:
        self.tokens = pieces
        self.special_token_ids = sorted(special)
        self.bos_token_id = None
        self.eos_token_id = min(tokenizer.end_tokens)
        self._tokenizer = tokenizer
        self._markers = markers
        self._single_bytes = {
            piece[0]: token for token, piece in enumerate(tokenizer.token_bytes) if len(piece) == 1
        }
        self._remembered = lru_cache(4096)(self._encode)

    def __call__(self, forced: bytes) -> list[int]:
        """Tokenizes text that a grammar forces, so that it is emitted as the model knows it."""
        return self._remembered(forced) if len(forced) <= _LONGEST_REMEMBERED else self._encode(forced)

    def _encode(self, forced: bytes) -> list[int]:
        tokens = self._tokenizer.encode_marked(forced.decode(), self._markers)
        if self._tokenizer.to_bytes(tokens) == forced:
            return tokens
        # The tokenizer has normalized the text.
        return [self._single_bytes[byte] for byte in forced if byte in self._single_bytes]
