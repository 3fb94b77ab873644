"""What a model's files say about text, before a tokenizer is built from it."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

# Many models end a turn with a token that their configuration forgets to list.
END_SPELLINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|call|>"),
    *("<|return|>", "<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<EOT>", "<｜end▁of▁sentence｜>"),
}


class PieceType(IntEnum):
    """SentencePiece's numbering, which GGUF keeps."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class PieceTable:
    """A tokenizer as single-file formats store it: a list of pieces and the name of an algorithm."""

    algorithm: str  # in GGUF's words: "gpt2" is byte-level BPE, "llama" SentencePiece BPE, "bert" WordPiece
    pieces: list[str]
    types: list[int]
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    pre_tokenizer: str | None = "default"  # None if the file names none
    add_space_prefix: bool = True
    lowercase: bool = True  # of WordPiece alone
    strip_accents: bool | None = None  # of WordPiece alone; None follows `lowercase`
    nfc: bool = False  # of byte-level BPE alone: text is put in Unicode's composed form first
    strips_after: frozenset[str] = frozenset()  # control tokens that swallow the whitespace after them

    def regularized(self) -> "PieceTable":
        """Spells each piece that is cut out of raw text as raw text is spelt."""
        if self.algorithm != "llama":
            return self
        kinds = zip(self.pieces, self.types, strict=True)
        pieces = [p.replace("▁", " ") if kind == PieceType.USER_DEFINED else p for p, kind in kinds]
        return replace(self, pieces=pieces)


def word_piece(word: str) -> str:
    """A table marks the pieces that start a word, where BERT's own files mark those that do not."""
    return word[2:] if word.startswith("##") else f"▁{word}"


@dataclass(frozen=True)
class Vocabulary:
    source: Path
    definition: dict[str, Any] | PieceTable  # the former is the content of a tokenizer.json
    roles: dict[str, str] = field(default_factory=dict)  # "bos_token" and its kin -> the token's text
    bos: int | None = None  # counts only if `roles` has no "bos_token"
    add_bos: bool | None = None  # None leaves it to the definition
    add_eos: bool = False  # to a text that is embedded
    end_tokens: frozenset[int] = frozenset()
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name; most models have only "default"
    notes: tuple[str, ...] = ()  # what the user should know of how it was read

    def mentions(self, piece: str) -> bool:
        """Whether the piece has a role, or a chat template writes it."""
        return piece in self.roles.values() or any(piece in text for text in self.chat_templates.values())

    def ends_by_spelling(self, token: int, piece: str, kind: int) -> bool:
        """Whether a piece is spelt as an end token, and is no mere text, as Gemma's HTML tag `</s>` is."""
        if piece not in END_SPELLINGS:
            return False
        # Files often fail to mark a control token, and nobody adds a token in these brackets as text.
        is_control = kind == PieceType.CONTROL or (kind == PieceType.USER_DEFINED and piece[1] in "|｜")
        return is_control or token in self.end_tokens or self.mentions(piece)

    def with_ends_marked(self, table: PieceTable) -> PieceTable:
        """Makes a control token of each piece that ends a reply by its spelling."""
        types = [
            PieceType.CONTROL
            if kind != PieceType.UNUSED and self.ends_by_spelling(token, piece, kind)
            else kind
            for token, (piece, kind) in enumerate(zip(table.pieces, table.types, strict=True))
        ]
        return replace(table, types=types)
