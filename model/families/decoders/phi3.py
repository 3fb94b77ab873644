"""Phi-3: Llama with one matrix for Q, K and V, and one for the gate and the up projection."""

from dataclasses import replace

from octavo.model.families.decoders import llama
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType


def _strip_after_added_tokens(table: PieceTable) -> PieceTable:
    """Makes the added tokens of a SentencePiece vocabulary swallow the whitespace after them."""
    if table.algorithm != "llama":
        return table
    added = {
        piece
        for piece, kind in zip(table.pieces, table.types, strict=True)
        if kind in (PieceType.CONTROL, PieceType.USER_DEFINED)
    }
    return replace(table, strips_after=frozenset(added - {"<s>", "<|endoftext|>"}))


FAMILIES = [
    Family(
        name="Phi-3",
        model_type="phi3",
        build=llama.build,
        huggingface=HuggingFaceSpec(
            defaults={"rms_norm_eps": 1e-5},
            tensor_names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
        ),
        gguf=GgufSpec(architecture="phi3", fix_pieces=_strip_after_added_tokens),
    )
]
