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
    pre_tokenizer: str = "default"
    add_space_prefix: bool = True
    lowercase: bool = True  # of WordPiece alone
    strips_after: frozenset[str] = frozenset()  # control tokens that swallow the whitespace after them

    def regularized(self) -> "PieceTable":
        """As llama.cpp reads a table. A piece that is cut out of raw text must be spelt as raw text is."""
        pieces, types = list(self.pieces), list(self.types)
        for token, (piece, kind) in enumerate(zip(self.pieces, self.types, strict=True)):
            if piece in END_SPELLINGS and kind in (PieceType.NORMAL, PieceType.USER_DEFINED):
                types[token] = PieceType.CONTROL
            elif kind == PieceType.USER_DEFINED and self.algorithm == "llama":
                pieces[token] = piece.replace("▁", " ")
        return replace(self, pieces=pieces, types=types)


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
