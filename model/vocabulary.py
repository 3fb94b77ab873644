"""What a model's files say about text, before a tokenizer is built from it."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any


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
    add_eos: bool = False  # to a text that is embedded, if the definition is a table
    end_tokens: frozenset[int] = frozenset()
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name; most models have only "default"
