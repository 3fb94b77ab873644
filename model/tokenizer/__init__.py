"""The tokenizer: encodes text as token ids, and gives each token's bytes.

Every format's vocabulary becomes a tokenizer.json, which Hugging Face's `tokenizers` library runs. A "control
token", as in llama.cpp, is what transformers calls a special token.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers

from octavo.model.errors import ModelError
from octavo.model.tokenizer import escaping, token_bytes, tokenizer_json
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary

_BOUNDARY_TOKENS = 256  # more than the tokens that cutting a text in two can add
_MAX_SLICE_CHARS = 1 << 16  # tokenizing takes some hundreds of bytes of memory for each token


class FramedText(NamedTuple):
    """A text or a pair, with the tokens that a model wants around it."""

    ids: list[int]
    spans: list[range]  # where each text's own tokens are
    second_start: int | None  # where the second token type starts, if there is one


class Tokenizer:
    """One model's tokenizer, with its BOS and end tokens. It is safe to use from several threads."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        """`size` is the model's vocabulary size, which is often padded beyond the tokenizer's."""
        self.roles = vocabulary.roles
        self.chat_templates = vocabulary.chat_templates
        self._vocab_size = size
        definition = vocabulary.definition
        if isinstance(definition, PieceTable):
            definition = tokenizer_json.from_piece_table(
                vocabulary.with_control_tokens_marked(definition), vocabulary.source
            )
        self._encoder = _build_encoder(definition, vocabulary)
        added = self._encoder.get_added_tokens_decoder()
        if (count := self._encoder.get_vocab_size(with_added_tokens=False)) > size + len(added):
            raise ModelError(
                vocabulary.source, f"not this model's tokenizer: it has {count:,} tokens, not {size:,}"
            )

        self._added_ids: dict[str, int] = {added[token].content: token for token in added if token < size}
        self.control_tokens = frozenset(token for token in added if added[token].special)
        # Control tokens have bytes here too. It is the detokenizer that leaves them out of a reply.
        self.token_bytes = token_bytes.build_table(self._encoder, definition, size, vocabulary.source)
        # Whether encoding puts a space before a text, as SentencePiece's dummy prefix does.
        self.adds_space_prefix = self.to_bytes(self._ids("a")).startswith(b" ")
        self.escape = escaping.Escaper([added[token].content for token in self.control_tokens])

        self.bos = self._special_token_id("bos_token", vocabulary.bos)
        eos = self._special_token_id("eos_token")
        self.adds_bos = self._wants_bos(vocabulary)
        lacks_eos = vocabulary.add_eos and self._encoder.encode("").ids[-1:] != [eos]
        if isinstance(vocabulary.definition, PieceTable) or lacks_eos:
            self._encoder.post_processor = self._post_processor(vocabulary, eos)
        self.end_tokens = self._find_end_tokens(vocabulary, added, eos)

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """Tokenizes a prompt. A control token's text becomes that token. If a BOS is wanted, there is one."""
        return self.encode_escaped(escaping.escape_marker(text), bos=bos)

    def encode_escaped(self, text: str, *, bos: bool = True) -> list[int]:
        """Tokenizes as `encode` does, but the parts that went through `escape` yield no control token."""
        ids = self._ids(text)
        if bos and self.adds_bos and self.bos is not None and ids[:1] != [self.bos]:
            ids.insert(0, self.bos)
        return ids

    def encode_for_pooling(self, first: str, second: str | None = None) -> FramedText:
        """Tokenizes a text or a pair to be embedded or classified, with tokens such as [CLS] and [SEP]."""
        texts = self.escape(first) if second is None else (self.escape(first), self.escape(second))
        (encoding,) = self._encoder.encode_batch_fast([texts])
        owners = encoding.sequence_ids  # 0 or 1 for a text's tokens, and None for the others
        spans: list[range] = []
        for text in (0,) if second is None else (0, 1):
            length = owners.count(text)
            start = owners.index(text) if length else spans[-1].stop if spans else 0
            spans.append(range(start, start + length))
        second_start = encoding.type_ids.index(1) if 1 in encoding.type_ids else None
        return FramedText(encoding.ids, spans, second_start)

    def encode_fragment(self, text: str) -> list[int]:
        """Tokenizes text from the middle of a reply: with no BOS, no added space, and no control token."""
        if not self.adds_space_prefix:
            return self._ids(self.escape(text))
        # A newline goes first to take the added space, and its tokens are then dropped.
        return self._ids("\n" + self.escape(text))[len(self._ids("\n")) :]

    def encode_marked(self, text: str, markers: Mapping[str, int]) -> list[int]:
        """Tokenizes as `encode_fragment` does, but gives these spellings their control tokens."""
        tokens = []
        for part in re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text):
            tokens += [markers[part]] if part in markers else self.encode_fragment(part)
        return tokens

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Says cheaply whether a long text has more than this many tokens. False proves nothing.

        It counts slice by slice, and stops early. Length alone will not do, since a normalizer may drop text.
        """
        slice_chars = min(8 * (tokens + _BOUNDARY_TOKENS), _MAX_SLICE_CHARS)
        counted = 0
        for start in range(0, len(text) - 2 * slice_chars, slice_chars):
            counted += max(0, len(self._ids(text[start : start + slice_chars])) - _BOUNDARY_TOKENS)
            if counted > tokens:
                return True
        return False

    def enough_for(self, text: str, tokens: int, most_chars: int, *, from_end: bool = False) -> str:
        """Returns a start of a long text that has the same first `tokens` tokens, or an end with its last.

        It tries longer and longer parts. If `most_chars` characters are not enough, it returns the whole.
        """
        chars = min(8 * (tokens + _BOUNDARY_TOKENS), most_chars)
        while chars < len(text) and chars <= most_chars:
            part = text[-chars:] if from_end else text[:chars]
            if len(self._ids(self.escape(part))) > tokens + _BOUNDARY_TOKENS:
                return part
            chars *= 2
        return text

    def decode(self, tokens: list[int]) -> str:
        """Turns tokens back into text, control tokens included."""
        return b"".join(self.bytes_per_token(tokens)).decode(errors="replace")

    def bytes_per_token(self, tokens: list[int], text: str | None = None) -> list[bytes]:
        """Returns each token's bytes, without the first space if encoding added it.

        If the `text` that was encoded is given, and does not itself start with the BOS, a BOS has no bytes.
        """
        pieces = [self.token_bytes[token] for token in tokens]
        has_bos = tokens[:1] == [self.bos]
        if has_bos and text is not None and not text.encode().startswith(pieces[0]):
            pieces[0] = b""
        first = 1 if has_bos else 0
        if self.adds_space_prefix and first < len(pieces):
            pieces[first] = pieces[first].removeprefix(b" ")
        return pieces

    def added_token_id(self, text: str) -> int | None:
        """Returns the id of the added token that has this text, whether or not it is a control token."""
        return self._added_ids.get(text)

    def to_bytes(self, tokens: list[int]) -> bytes:
        """Joins the tokens' bytes as they are. Ids beyond the model's vocabulary are skipped."""
        return b"".join(self.token_bytes[token] for token in tokens if token < len(self.token_bytes))

    def _ids(self, text: str) -> list[int]:
        # Only the batch calls release the GIL, without which a long prompt would stall every stream.
        ids: list[int] = self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _special_token_id(self, role: str, fallback: int | None = None) -> int | None:
        """Returns the id of the token that has a role such as "bos_token", if the model has that token."""
        token = self._encoder.token_to_id(self.roles[role]) if role in self.roles else fallback
        return token if token is not None and 0 <= token < self._vocab_size else None

    def _wants_bos(self, vocabulary: Vocabulary) -> bool:
        """Says whether prompts start with a BOS: as the files state, or else by the tokenizer's default."""
        if isinstance(vocabulary.definition, PieceTable) and tokenizer_json.needs_bos(vocabulary.definition):
            return True
        if vocabulary.add_bos is not None:
            return vocabulary.add_bos
        if isinstance(vocabulary.definition, PieceTable):
            return tokenizer_json.adds_bos_by_default(vocabulary.definition)
        empty_text: list[int] = self._encoder.encode("").ids
        return empty_text[:1] == [self.bos]

    def _post_processor(self, vocabulary: Vocabulary, eos: int | None) -> Any:
        """Builds the template of special tokens around a text or a pair, which a tokenizer.json has."""
        table = vocabulary.definition if isinstance(vocabulary.definition, PieceTable) else None
        if table and table.algorithm == "bert":
            first = self._special_token_id("cls_token", self.bos)
            last = self._special_token_id("sep_token")
        else:
            first = self.bos if self.adds_bos else None
            last = eos if vocabulary.add_eos else None
        single = ["$A"]
        second = ["$B:1"]
        special_tokens = []
        if first is not None:
            single.insert(0, "open")
            special_tokens.append(("open", first))
        if last is not None:
            single.append("close")
            second.append("close:1")
            special_tokens.append(("close", last))
        if table and table.pair_separator is not None and last is not None:
            second = ["separator", "$B:0", "close"]  # such models have only one token type
            special_tokens.append(("separator", table.pair_separator))
        return tokenizers.processors.TemplateProcessing(
            single=single, pair=single + second, special_tokens=special_tokens
        )

    def _find_end_tokens(
        self, vocabulary: Vocabulary, added: dict[int, Any], eos: int | None
    ) -> frozenset[int]:
        """Collects the tokens that end a reply, which llama.cpp calls end-of-generation (EOG) tokens."""
        ends: set[int | None] = set()
        for token, entry in added.items():
            piece_type = PieceType.CONTROL if entry.special else PieceType.USER_DEFINED
            if vocabulary.is_known_end_token(token, entry.content, piece_type):
                ends.add(token)
        ends |= {*vocabulary.end_tokens, eos}
        # In the Harmony format, `<|end|>` ends only one channel of a turn, even if a file lists it.
        if {"<|return|>", "<|call|>"} <= self._added_ids.keys():
            ends.discard(self._added_ids.get("<|end|>"))
        return frozenset(token for token in ends if token is not None and 0 <= token < self._vocab_size)


def _build_encoder(definition: dict[str, Any], vocabulary: Vocabulary) -> Any:
    """Loads the content of a tokenizer.json into the `tokenizers` library, or raises ModelError."""
    try:
        encoder = escaping.load_encoder(definition)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # the library raises plain Exception, and its panics are not even that
        raise ModelError(vocabulary.source, f"damaged or unsupported tokenizer: {error!s:.200}") from None
    if getattr(encoder.model, "unk_token", None) and encoder.token_to_id(encoder.model.unk_token) is None:
        raise ModelError(
            vocabulary.source, f"damaged: the tokenizer lacks its own {encoder.model.unk_token:.40}"
        )
    # A tokenizer.json may ask for truncation and padding, left over from training.
    encoder.no_truncation()
    encoder.no_padding()
    return encoder
