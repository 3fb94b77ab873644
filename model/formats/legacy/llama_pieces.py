"""Llama's vocabulary as the old binary formats store it: raw bytes, whose types follow from their ids."""

from collections.abc import Sequence
from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary

_FIXED = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def llama_vocabulary(source: Path, records: Sequence[tuple[bytes, float | None]]) -> Vocabulary:
    """Builds a vocabulary from each piece's bytes and score.

    A piece with no score is ranked by its id. That is SentencePiece's order, but for runs of spaces.
    """
    if len(records) < len(_FIXED):
        raise ModelError(source, f"damaged: {len(records)} tokens are too few for a Llama vocabulary")
    pieces = [piece.decode(errors="replace").replace(" ", "▁") for piece, _ in records[len(_FIXED) :]]
    types: list[int] = [PieceType.UNKNOWN, *[PieceType.CONTROL] * 2, *[PieceType.BYTE] * 256]
    scores = [-float(token) if score is None else score for token, (_, score) in enumerate(records)]
    table = PieceTable("llama", _FIXED + pieces, types + [PieceType.NORMAL] * len(pieces), scores)
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    # One of llama2.c's stories ends with the next one's BOS.
    return Vocabulary(source, table, roles, end_tokens=frozenset({1, 2}))
