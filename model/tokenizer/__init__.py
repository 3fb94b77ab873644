"""Text to token ids, and each token's bytes."""

from typing import Any

import tokenizers

from octavo.model.errors import ModelError
from octavo.model.tokenizer import escaping, token_bytes, tokenizer_json
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary

_UNSETTLED = 256  # more than the tokens that cutting a text in two can add
_LONGEST_SLICE = 1 << 16  # characters. Tokenizing takes some hundreds of bytes of memory for each token.


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        """`size` is the model's vocabulary, which is often padded beyond the tokenizer's."""
        self.roles, self.chat_templates = vocabulary.roles, vocabulary.chat_templates
        definition, usual_bos = vocabulary.definition, None
        if isinstance(definition, PieceTable):
            usual_bos = tokenizer_json.adds_bos(definition)
            definition = tokenizer_json.to_definition(
                vocabulary.with_ends_marked(definition), vocabulary.source
            )
        self._encoder = _encoder(definition, vocabulary)
        added = self._encoder.get_added_tokens_decoder()
        if (count := self._encoder.get_vocab_size(with_added_tokens=False)) > size + len(added):
            raise ModelError(
                vocabulary.source, f"not this model's tokenizer: it has {count:,} tokens, not {size:,}"
            )

        self._added: dict[str, int] = {added[token].content: token for token in added if token < size}
        self.control_tokens = frozenset(token for token in added if added[token].special)
        # What each token spells. Output leaves out control tokens.
        self.token_bytes = token_bytes.table(self._encoder, definition, size, vocabulary.source)
        # If so, a space at the start of a text is an artefact of the tokenizer.
        self.adds_space_prefix = self.spell(self._ids("a")).startswith(b" ")
        self.escape = escaping.Escaper([added[token].content for token in self.control_tokens])

        self.bos = self._role("bos_token", vocabulary.bos, size)
        if usual_bos is None:
            usual_bos = self._encoder.encode("").ids[:1] == [self.bos]
        self.adds_bos = usual_bos if vocabulary.add_bos is None else vocabulary.add_bos
        if isinstance(vocabulary.definition, PieceTable):
            self._encoder.post_processor = self._framing(vocabulary, vocabulary.definition.algorithm, size)
        elif vocabulary.add_eos and self._encoder.encode("").ids[-1:] != [
            self._role("eos_token", None, size)
        ]:
            self._encoder.post_processor = self._framing(vocabulary, "", size)
        kinds = {True: PieceType.CONTROL, False: PieceType.USER_DEFINED}
        ends = {
            token
            for token, entry in added.items()
            if vocabulary.ends_by_spelling(token, entry.content, kinds[entry.special])
        }
        if {"<|return|>", "<|call|>"} <= self._added.keys():  # there it ends only one channel of a turn
            ends.discard(self._added.get("<|end|>"))
        ends |= {*vocabulary.end_tokens, self._role("eos_token", None, size)}
        self.end_tokens = frozenset(token for token in ends if token is not None and 0 <= token < size)

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """The spelling of a control token becomes that token. A model that wants a BOS gets exactly one."""
        return self.encode_escaped(escaping.escape_marker(text), bos=bos)

    def encode_escaped(self, text: str, *, bos: bool = True) -> list[int]:
        """Like `encode`, but the parts of the text that went through `escape` hold no control token."""
        ids = self._ids(text)
        if bos and self.adds_bos and self.bos is not None and ids[:1] != [self.bos]:
            ids.insert(0, self.bos)
        return ids

    def encode_whole(self, first: str, second: str | None = None) -> tuple[list[int], int | None]:
        """A text or a pair, framed as the model expects, and where the second text starts."""
        texts = [self.escape(text) for text in (first, second) if text is not None]
        (encoding,) = self._encoder.encode_batch_fast([texts[0] if second is None else tuple(texts)])
        return encoding.ids, encoding.type_ids.index(1) if 1 in encoding.type_ids else None

    def encode_fragment(self, text: str) -> list[int]:
        """Text from the middle of a reply: no BOS, no added space, and no control token."""
        if not self.adds_space_prefix:
            return self._ids(self.escape(text))
        return self._ids("\n" + self.escape(text))[len(self._ids("\n")) :]

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Counts a long text slice by slice, and stops once it has more than this many tokens.

        Length alone proves nothing, since a normalizer may drop text.
        """
        size = min(8 * (tokens + _UNSETTLED), _LONGEST_SLICE)
        counted = 0
        for start in range(0, len(text) - 2 * size, size):
            counted += max(0, len(self._ids(text[start : start + size])) - _UNSETTLED)
            if counted > tokens:
                return True
        return False

    def decode(self, tokens: list[int]) -> str:
        """Control tokens are spelt out."""
        return b"".join(self.pieces_of(tokens)).decode(errors="replace")

    def pieces_of(self, tokens: list[int], text: str | None = None) -> list[bytes]:
        """The tokens' bytes, less the first space that encoding added, and less a BOS that `text` lacks."""
        pieces = [self.token_bytes[token] for token in tokens]
        first = int(tokens[:1] == [self.bos])
        if first and text is not None and not text.encode().startswith(pieces[0]):
            pieces[0] = b""
        if self.adds_space_prefix and first < len(pieces):
            pieces[first] = pieces[first].removeprefix(b" ")
        return pieces

    def find(self, spelling: str) -> int | None:
        """The added token, control or not, that is spelt so."""
        return self._added.get(spelling)

    def spell(self, tokens: list[int]) -> bytes:
        return b"".join(self.token_bytes[token] for token in tokens if token < len(self.token_bytes))

    def _framing(self, vocabulary: Vocabulary, algorithm: str, size: int) -> Any:
        """What a tokenizer.json states for itself: the tokens around a whole text, and around a pair."""
        opener = self.bos if self.adds_bos else None
        closer = self._role("eos_token", None, size) if vocabulary.add_eos else None
        if algorithm == "bert":
            opener, closer = self._role("cls_token", self.bos, size), self._role("sep_token", None, size)
        frame = {name: token for name, token in (("open", opener), ("close", closer)) if token is not None}
        single = [part for part in ("open", "$A", "close") if part in frame or part == "$A"]
        pair = [*single, "$B:1", *["close:1"] * ("close" in frame)]
        return tokenizers.processors.TemplateProcessing(
            single=single, pair=pair, special_tokens=list(frame.items())
        )

    def _ids(self, text: str) -> list[int]:
        # Only the batch calls let go of the GIL, without which a long prompt would stall every stream.
        ids: list[int] = self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _role(self, role: str, fallback: int | None, size: int) -> int | None:
        token = self._encoder.token_to_id(self.roles[role]) if role in self.roles else fallback
        return token if token is not None and 0 <= token < size else None


def _encoder(definition: dict[str, Any], vocabulary: Vocabulary) -> Any:
    try:
        encoder = tokenizers.Tokenizer.from_str(escaping.with_unescaping(definition))
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # the library raises plain Exception, and its panics are not even that
        raise ModelError(vocabulary.source, f"damaged or unsupported tokenizer: {error!s:.200}") from None
    if getattr(encoder.model, "unk_token", None) and encoder.token_to_id(encoder.model.unk_token) is None:
        raise ModelError(
            vocabulary.source, f"damaged: the tokenizer lacks its own {encoder.model.unk_token:.40}"
        )
    encoder.no_truncation()  # a tokenizer.json may ask for both, left over from training
    encoder.no_padding()
    return encoder
