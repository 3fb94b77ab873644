"""Gives the files that Octavo 0.1 wrote their meaning, where its writer departed from llama.cpp's."""

from dataclasses import replace

from octavo.model.formats.gguf import keys as gguf_keys
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary
from octavo.model.weights.checkpoint import Config


def wrote(metadata: Config) -> bool:
    """It left no mark, but llama.cpp's tools add a file type and later releases a `general.type`."""
    general = {key for key in metadata.under("general.").values if not key.startswith("sampling.")}
    return general == {"architecture", "name", "quantization_version"}


def restored_config(config: Config, own: Config) -> Config:
    """It stated YaRN's magnitude in a key that llama.cpp ignores, and left out a Granite's scale of 1."""
    values = dict(config.values)
    if gguf_keys.YARN_ATTN_FACTOR in own:
        magnitude = own.number(gguf_keys.YARN_ATTN_FACTOR)
        values["rope_parameters"] = {
            **config.section("rope_parameters").values,
            "attention_factor": magnitude,
        }
    if "attention.scale" not in own:
        values["attention_multiplier"] = None
    return Config(config.source, values)


def restored_vocabulary(vocabulary: Vocabulary) -> Vocabulary:
    """It made every `</s>` a control token. One that is text has no role, and no `<s>` that is a control."""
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
