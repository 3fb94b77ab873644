"""Gives the files that Octavo 0.1 wrote their meaning, where its writer departed from llama.cpp's."""

from dataclasses import replace

from octavo.model.formats.gguf import keys
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary
from octavo.model.weights.checkpoint import Config


def wrote(metadata: Config) -> bool:
    """Tells whether Octavo 0.1 wrote a file.

    It left no mark, but llama.cpp's tools add a file type and later releases a `general.type`.
    """
    general = {key for key in metadata.under("general.").values if not key.startswith("sampling.")}
    return general == {"architecture", "name", "quantization_version"}


def restored_config(config: Config, hparams: Config) -> Config:
    """Restores YaRN's magnitude, from a key that llama.cpp ignores, and an unstated attention scale of 1."""
    if keys.YARN_ATTN_FACTOR in hparams:
        magnitude = hparams.number(keys.YARN_ATTN_FACTOR)
        rope = config.section("rope_parameters").updated({"attention_factor": magnitude})
        config = config.updated({"rope_parameters": rope.values})
    if "attention.scale" not in hparams:
        config = config.updated({"attention_multiplier": None})
    return config


def restored_vocabulary(vocabulary: Vocabulary) -> Vocabulary:
    """Turns `</s>` back into text where it was text, since that release always made it a control token.

    One that is text has no role, and no `<s>` that is a control token.
    """
    table = vocabulary.definition
    assert isinstance(table, PieceTable)
    if "</s>" not in table.pieces or vocabulary.mentions("</s>"):
        return vocabulary
    kind = table.types[table.pieces.index("<s>")] if "<s>" in table.pieces else PieceType.NORMAL
    if kind == PieceType.CONTROL:
        return vocabulary
    token = table.pieces.index("</s>")
    types = [*table.types[:token], kind, *table.types[token + 1 :]]
    return replace(
        vocabulary, definition=replace(table, types=types), end_tokens=vocabulary.end_tokens - {token}
    )
