"""Lark grammars, followed a byte at a time."""

from llguidance import LLMatcher, LLTokenizer

_BYTES = LLTokenizer("byte")


class ByteGrammar:
    def __init__(self, lark):
        self._start = LLMatcher(_BYTES, LLMatcher.grammar_from_lark(lark), log_level=0)
        assert not self._start.is_error(), self._start.get_error()

    def allows(self, text):
        matcher = self._start.deep_copy()
        return (
            matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()
        )

    def walk(self, rng, enders=()):
        """Writes whatever the grammar allows, with a liking for escapes and for what ends a part."""
        matcher = self._start.deep_copy()
        liked = [each.encode() for each in ('"', "'", "}", "]", ",", "\\", *enders) if each]
        text = b""
        while len(text) < 5000:
            bits = int.from_bytes(matcher.compute_bitmask(), "little")
            allowed = [byte for byte in range(255) if bits >> byte & 1]
            if matcher.is_accepting() and (not allowed or rng.random() < 0.4):
                return text.decode()
            assert allowed, f"a dead end after {text}"
            fitting = [
                each
                for each in liked
                if each[0] in allowed and matcher.validate_tokens(list(each)) == len(each)
            ]
            if fitting and rng.random() < (0.4 if len(text) < 200 else 0.9):
                piece = rng.choice(fitting)
            else:
                piece = bytes(
                    [rng.choice([byte for byte in allowed if byte < 128 or rng.random() < 0.1] or allowed)]
                )
            assert matcher.consume_tokens(list(piece))
            text += piece
        raise AssertionError(f"it does not end: {text[-200:]}")
