"""A model's vocabulary, special tokens and chat templates as its files give them, for `Tokenizer` to use."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

# Many models end a turn with a token that their configuration forgets to list.
_KNOWN_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|call|>"),
    *("<|return|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<EOT>", "<｜end▁of▁sentence｜>"),
    "<turn|>",
    "<|tool_response>",  # Gemma 4 opens the result of its own call, and waits for it
}
# Gemma 4's GGUF files have these as ordinary added tokens, so a user's text could forge a call or a result.
_KNOWN_MARKERS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}
# A GGUF that was converted from a SentencePiece model may have an image's tokens as ordinary ones too.
_KNOWN_MARKERS |= {
    "<start_of_image>",
    "<end_of_image>",
    "<image_soft_token>",
    "<|image>",
    "<|image|>",
    "<image|>",
}


class PieceType(IntEnum):
    """A token's type, in SentencePiece's numbering, which GGUF keeps in `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class PieceTable:
    """A tokenizer as GGUF and other single-file formats store it: an algorithm's name and a list of pieces.

    A piece is a token's text, and its index is the token's id.
    """

    # In GGUF's words: "gpt2" is byte-level BPE, "llama" SentencePiece BPE, "t5" Unigram, "bert" WordPiece.
    # "gemma4" is "gpt2" with the pre-tokenizer of that name, which merges characters and not bytes.
    algorithm: str
    pieces: list[str]
    types: list[int]  # each is a PieceType
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    pre_tokenizer: str | None = "default"  # None if the file names none
    add_space_prefix: bool = True
    lowercase: bool = True  # for WordPiece only
    strip_accents: bool | None = None  # for WordPiece only; None follows `lowercase`
    nfc: bool = False  # for BPE by merges only: text is put in Unicode's composed form first
    strips_after: frozenset[str] = frozenset()  # control tokens that swallow the whitespace after them
    prepend_scheme: str | None = None  # for BPE over characters; "first" starts the whole text with a space
    charsmap: bytes = b""  # for Unigram only: SentencePiece's compiled rules of normalization
    remove_extra_whitespaces: bool = False  # for Unigram only: spaces are trimmed, and a run becomes one
    pair_separator: int | None = None  # the token after the first text's EOS, as in RoBERTa's pairs

    def with_raw_spaces(self) -> "PieceTable":
        """Writes "▁" as a space in SentencePiece's user-defined pieces, which are matched in raw text."""
        if self.algorithm not in ("llama", "t5"):
            return self
        pieces = [
            piece.replace("▁", " ") if piece_type == PieceType.USER_DEFINED else piece
            for piece, piece_type in zip(self.pieces, self.types, strict=True)
        ]
        return replace(self, pieces=pieces)


def word_piece(word: str) -> str:
    """Converts a WordPiece token from BERT's notation to a table's.

    A table marks the pieces that start a word with "▁", while BERT marks those that do not with "##".
    """
    return word[2:] if word.startswith("##") else f"▁{word}"


@dataclass(frozen=True)
class Vocabulary:
    """All that a format's reader has found about the tokenizer."""

    source: Path  # the file that error messages name
    definition: dict[str, Any] | PieceTable  # the former is the content of a tokenizer.json
    roles: dict[str, str] = field(default_factory=dict)  # special tokens' texts, as in {"bos_token": "<s>"}
    bos: int | None = None  # counts only if `roles` has no "bos_token"
    add_bos: bool | None = None  # None leaves it to the definition
    add_eos: bool = False  # whether a text that is embedded ends with an EOS
    end_tokens: frozenset[int] = frozenset()  # the EOS and end-of-turn tokens that the files list
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name; most models have only "default"
    notes: tuple[str, ...] = ()  # what the user should know of how it was read

    def has(self, piece: str) -> bool:
        """Says whether there is an added token or a piece with this text."""
        if isinstance(self.definition, PieceTable):
            return piece in self.definition.pieces
        return any(token["content"] == piece for token in self.definition.get("added_tokens", []))

    def mentions(self, piece: str) -> bool:
        """Says whether the piece is one of the named special tokens, or occurs in a chat template."""
        return piece in self.roles.values() or any(piece in text for text in self.chat_templates.values())

    def is_known_end_token(self, token: int, piece: str, piece_type: int) -> bool:
        """Says whether a piece has the text of a well-known end token, and is meant as one.

        It may be plain text instead, as Gemma's HTML tag `</s>` is.
        """
        if piece not in _KNOWN_END_TOKENS:
            return False
        # Files often fail to mark a control token, and nobody adds a token like `<|this|>` as text.
        looks_like_control = piece_type == PieceType.USER_DEFINED and piece[1] in "|｜"
        is_control = piece_type == PieceType.CONTROL or looks_like_control
        return is_control or token in self.end_tokens or self.mentions(piece)

    def with_control_tokens_marked(self, table: PieceTable) -> PieceTable:
        """Returns the table with each well-known end token or marker as a control token."""
        types = [
            PieceType.CONTROL
            if (piece_type != PieceType.UNUSED and self.is_known_end_token(token, piece, piece_type))
            or (piece_type == PieceType.USER_DEFINED and piece in _KNOWN_MARKERS)
            else piece_type
            for token, (piece, piece_type) in enumerate(zip(table.pieces, table.types, strict=True))
        ]
        return replace(table, types=types)
