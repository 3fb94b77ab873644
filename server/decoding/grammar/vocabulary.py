"""A model's tokens as llguidance sees them."""

from collections.abc import Mapping
from functools import lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from octavo.model.tokenizer import Tokenizer

_LONGEST_REMEMBERED = 64  # bytes of forced text, such as a key, which comes again and again


class Vocabulary:
    """Holds the tokenizer that llguidance computes its masks with."""

    def __init__(self, tokenizer: Tokenizer, markers: Mapping[str, int]) -> None:
        """`markers` are control tokens that a grammar takes for the text that they spell."""
        pieces = list(tokenizer.token_bytes)
        special = (tokenizer.control_tokens - set(markers.values())) | tokenizer.end_tokens
        wrapped = _WrappedTokenizer(tokenizer, markers, pieces, [t for t in special if t < len(pieces)])
        self.llguidance = LLTokenizer(TokenizerWrapper(wrapped), eos_token=sorted(tokenizer.end_tokens))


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
