"""Reads the tokenizer files of a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.formats.files import optional_json, read_json, read_text
from octavo.model.formats.huggingface import sentencepiece
from octavo.model.formats.huggingface.config import text_config
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary, word_piece
from octavo.model.weights.checkpoint import Config

DEFINITIONS = ("tokenizer.json", "tokenizer.model", "vocab.txt")  # the first that exists counts
_WORD_PIECE_ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")}
_MAX_TOKENS = 1 << 22


def read_vocabulary(folder: Path, path: Path | None = None) -> Vocabulary:
    """Reads a folder's tokenizer. `path` is the file that defines the tokens, if it is not the usual one."""
    settings = optional_json(folder / "tokenizer_config.json")
    config = optional_json(folder / "config.json")
    generation = optional_json(folder / "generation_config.json")
    roles = {}
    for key, value in {**optional_json(folder / "special_tokens_map.json").values, **settings.values}.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            roles[key] = text
    if path is None:
        path = folder / next((name for name in DEFINITIONS if (folder / name).exists()), DEFINITIONS[0])
    definition: dict[str, Any] | PieceTable
    if path.suffix == ".model":
        definition = _with_added_tokens(sentencepiece.read_table(path), settings)
    elif path.suffix == ".txt":
        definition = _word_pieces(path, settings)
        roles = _WORD_PIECE_ROLES | roles
    else:
        definition = read_json(path)
    return Vocabulary(
        path,
        definition,
        roles,
        bos=next(iter(_ids(config, "bos_token_id")), None),
        add_bos=settings.optional_flag("add_bos_token"),
        add_eos=settings.flag("add_eos_token", False),
        end_tokens=frozenset(
            token
            for each in (config, text_config(config), generation)
            for token in _ids(each, "eos_token_id")
        ),
        chat_templates=read_chat_templates(folder),
    )


def _with_added_tokens(table: PieceTable, settings: Config) -> PieceTable:
    """Extends a SentencePiece table with the tokens that transformers keeps in files of its own."""
    listed = optional_json(settings.source.with_name("added_tokens.json"))
    added = {listed.size(text): (text, True) for text in listed.values}
    entries = settings.section("added_tokens_decoder")
    strips_after = set()
    for key in filter(str.isdecimal, entries.values):
        entry = entries.section(key)
        added[int(key[:9])] = entry.text("content"), entry.flag("special", True)
        if entry.flag("rstrip", False):
            strips_after.add(entry.text("content"))
    if max(added, default=0) >= _MAX_TOKENS:
        raise ModelError(settings.source, f"damaged: an added token has the id {max(added):,}")
    more = max(0, max(added, default=0) + 1 - len(table.pieces))
    pieces = table.pieces + [""] * more
    types = table.types + [PieceType.UNUSED] * more
    for token, (text, special) in added.items():
        if types[token] != PieceType.UNKNOWN:
            pieces[token] = text
            types[token] = PieceType.CONTROL if special else PieceType.USER_DEFINED
    return replace(
        table,
        pieces=pieces,
        types=types,
        scores=table.scores + [0.0] * more,
        strips_after=frozenset(strips_after),
    )


def _word_pieces(path: Path, settings: Config) -> PieceTable:
    """Reads a vocab.txt, which has a line for each piece."""
    words = read_text(path).removesuffix("\n").split("\n")
    controls = _WORD_PIECE_ROLES.values()
    pieces = [word if word in controls else word_piece(word) for word in words]
    types: list[int] = [PieceType.CONTROL if word in controls else PieceType.NORMAL for word in words]
    return PieceTable(
        "bert",
        pieces,
        types,
        lowercase=settings.flag("do_lower_case", True),
        strip_accents=settings.optional_flag("strip_accents"),
    )


def _ids(config: Config, key: str) -> list[int]:
    value = config.values.get(key)
    return [value] if type(value) is int else config.items(key, int, [])


def read_chat_templates(folder: Path) -> dict[str, str]:
    """Reads the templates by name, from chat_template.jinja, or chat_template.json, or the settings."""
    if (path := folder / "chat_template.jinja").exists():
        others = sorted(folder.glob("additional_chat_templates/*.jinja"))
        return {"default": read_text(path)} | {other.stem: read_text(other) for other in others}
    settings = optional_json(folder / "chat_template.json")
    if "chat_template" not in settings:
        settings = optional_json(folder / "tokenizer_config.json")
    if isinstance(settings.values.get("chat_template"), list):
        entries = (Config(settings.source, entry) for entry in settings.items("chat_template", dict))
        return {entry.text("name"): entry.text("template") for entry in entries}
    return {"default": settings.text("chat_template")} if "chat_template" in settings else {}
