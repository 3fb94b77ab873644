"""Reads and writes a GGUF's tokenizer keys.

GGUF names each algorithm after a model: "gpt2" is byte-level BPE, "llama" SentencePiece BPE, "t5" Unigram and
"bert" WordPiece. "gemma4" is BPE over characters.
"""

from dataclasses import replace
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families import family_in_gguf
from octavo.model.formats.gguf import octavo_0_1
from octavo.model.tokenizer.vocabulary import PieceTable, PieceType, Vocabulary
from octavo.model.weights.checkpoint import Config

# Hugging Face's name for each special token's role, and GGUF's.
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "cls_token": "cls",
    "sep_token": "seperator",  # so spelt
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_MORE_END_TOKENS = "tokenizer.octavo.end_token_ids"  # those for which llama.cpp has no key left
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
}
_GUESSED_SPLITTING = (
    "The GGUF names no pre-tokenizer (tokenizer.ggml.pre), so text is split by a guess, which can make "
    "replies worse. Convert the model again, or give --tokenizer with its tokenizer.json."
)


def read_vocabulary(metadata: Config) -> Vocabulary:
    """Reads the tokenizer of any GGUF, even of one whose architecture Octavo does not run."""
    tokenizer = metadata.under("tokenizer.ggml.")
    table = _read_table(tokenizer)
    if family := family_in_gguf(metadata.values.get("general.architecture")):
        table = family.gguf.fix_pieces(table)
    ids = _special_ids(tokenizer, table)
    add_eos = tokenizer.flag("add_eos_token", table.algorithm == "t5")
    if add_eos and table.algorithm != "bert" and tokenizer.flag("add_sep_token", False):
        table = replace(table, pair_separator=ids.get("seperator", ids.get("eos")))
    named = metadata.under("tokenizer.chat_template.")
    templates = {name: named.text(name) for name in named.values}
    if "tokenizer.chat_template" in metadata:
        templates["default"] = metadata.text("tokenizer.chat_template")
    end_tokens = [ids[role] for role in _END_ROLES if role in ids]
    vocabulary = Vocabulary(
        metadata.source,
        table,
        roles={name: table.pieces[ids[role]] for name, role in _ROLES.items() if role in ids},
        bos=ids.get("bos"),
        add_bos=tokenizer.optional_flag("add_bos_token"),
        add_eos=add_eos,
        end_tokens=frozenset(end_tokens + metadata.items(_MORE_END_TOKENS, int, [])),
        chat_templates=templates,
        notes=(_GUESSED_SPLITTING,) if table.algorithm == "gpt2" and not table.pre_tokenizer else (),
    )
    return octavo_0_1.restored_vocabulary(vocabulary) if octavo_0_1.wrote(metadata) else vocabulary


def vocabulary_keys(vocabulary: Vocabulary) -> dict[str, Any]:
    """Gives the keys that state a vocabulary, which must be defined by a table of pieces."""
    table = vocabulary.definition
    assert isinstance(table, PieceTable)
    ids = {piece: token for token, piece in enumerate(table.pieces)}
    roles = {role: ids.get(vocabulary.roles.get(name, "")) for name, role in _ROLES.items()}
    starts = (roles["cls"], roles["bos"], vocabulary.bos)
    roles["bos"] = next((token for token in starts if token is not None), None)
    if table.pair_separator is not None:
        roles["seperator"] = table.pair_separator
        if roles["eos"] is None:
            roles["eos"] = table.pair_separator
    other_ends = sorted(token for token in vocabulary.end_tokens if token != roles["eos"])
    roles |= zip(("eot", "eom"), other_ends, strict=False)
    tokenizer: dict[str, Any] = {f"{role}_token_id": token for role, token in roles.items()}
    tokenizer |= {
        "model": table.algorithm,
        "pre": table.pre_tokenizer,
        "tokens": table.pieces,
        "merges": table.merges,
        "token_type": list(map(int, table.types)),
        "add_bos_token": vocabulary.add_bos,
        "add_eos_token": vocabulary.add_eos,
        "normalizer.strip_accents": table.strip_accents,
        "normalizer.nfc": table.nfc or None,
        "metaspace.prepend_scheme": table.prepend_scheme,
    }
    if table.pair_separator is not None:
        tokenizer |= {"add_eos_token": True, "add_sep_token": True}
    if table.algorithm in ("llama", "t5"):
        tokenizer |= {"scores": table.scores, "add_space_prefix": table.add_space_prefix}
    if table.algorithm == "t5":
        tokenizer["remove_extra_whitespaces"] = table.remove_extra_whitespaces
        tokenizer["precompiled_charsmap"] = table.charsmap or None
    if table.algorithm == "bert":
        tokenizer |= {"token_type_count": 2, "normalizer.lowercase": table.lowercase, "add_bos_token": True}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    for name, text in vocabulary.chat_templates.items():
        metadata["tokenizer.chat_template" if name == "default" else f"tokenizer.chat_template.{name}"] = text
    metadata[_MORE_END_TOKENS] = other_ends[2:]
    return metadata


def _read_table(tokenizer: Config) -> PieceTable:
    if "tokens" not in tokenizer:
        raise ModelError(tokenizer.source, "missing tokenizer: the file has no tokenizer.ggml.tokens")
    pieces = tokenizer.items("tokens", str)
    algorithm = tokenizer.text("model")
    table = PieceTable(
        algorithm=algorithm,
        pieces=pieces,
        types=tokenizer.items("token_type", int, [PieceType.NORMAL] * len(pieces)),
        scores=_scores(tokenizer, len(pieces)),
        merges=tokenizer.items("merges", str, []),
        pre_tokenizer=tokenizer.text("pre", "") or None,
        add_space_prefix=tokenizer.flag("add_space_prefix", algorithm != "t5"),
        lowercase=tokenizer.flag("normalizer.lowercase", True),
        strip_accents=tokenizer.optional_flag("normalizer.strip_accents"),
        nfc=tokenizer.flag("normalizer.nfc", False),
        prepend_scheme=tokenizer.text("metaspace.prepend_scheme", "") or None,
        charsmap=_charsmap(tokenizer) if algorithm == "t5" else b"",
        remove_extra_whitespaces=tokenizer.flag("remove_extra_whitespaces", False),
    )
    if not len(pieces) == len(table.types) == len(table.scores):
        cause = "damaged: the tokenizer's tokens, types and scores differ in number"
        raise ModelError(tokenizer.source, cause)
    return table


def _charsmap(tokenizer: Config) -> bytes:
    """Reads SentencePiece's rules of normalization, whose bytes may be stored as signed integers."""
    return bytes(byte & 0xFF for byte in tokenizer.items("precompiled_charsmap", int, []))


def _scores(tokenizer: Config, count: int) -> list[float]:
    """Reads the pieces' scores, which llama.cpp takes as integers too."""
    stated = tokenizer.values.get("scores")
    if isinstance(stated, list) and stated and type(stated[0]) is int:
        return [float(score) for score in stated]
    return tokenizer.items("scores", float, [0.0] * count)


def _special_ids(tokenizer: Config, table: PieceTable) -> dict[str, int]:
    """Maps each role that a token has to that token."""
    usual = _USUAL_IDS.get(table.algorithm, {})
    ids = {}
    for role in (*_ROLES.values(), *_END_ROLES):
        token = tokenizer.values.get(f"{role}_token_id", usual.get(role))
        if type(token) is int and 0 <= token < len(table.pieces):
            ids[role] = token
    return ids
