"""Keeps a user's text from becoming a control token, though a chat template joins it to real ones.

The tokenizer finds control tokens in the raw text, and normalizes what lies between them afterwards. So an
invisible break inside a token's text hides it, and a first step of normalization takes the break out again.
The text is then split into exactly the tokens that it would have if that control token did not exist.
"""

import json
import re
from itertools import groupby, pairwise
from operator import itemgetter
from os.path import commonprefix
from typing import Any

import tokenizers

# These are noncharacters, which Unicode sets aside for a program's own use.
_MARKER = "\ufdd0"
_BREAK = _MARKER + "\ufdd1"
_LITERAL_MARKER = _MARKER + "\ufdd2"


def escape_marker(text: str) -> str:
    """Protects any marker that is in the text itself, so that unescaping leaves the text as it was."""
    return text.replace(_MARKER, _LITERAL_MARKER)


class Escaper:
    """Puts a break after the first character of each control token that occurs in a text."""

    def __init__(self, control_texts: list[str]) -> None:
        self._prefixes = {text[:end] for text in control_texts for end in range(1, len(text))}
        self._max_length = max(map(len, control_texts), default=0)
        breakable = sorted(text for text in control_texts if len(text) > 1)
        pattern = f"(?={_trie_regex(breakable)})." if breakable else "(?!)"  # the latter never matches
        self._first_character = re.compile(pattern, re.DOTALL)

    def __call__(self, text: str) -> str:
        text = escape_marker(text)
        cuts = {match.end() for match in self._first_character.finditer(text)}
        # At the end of the text, a control token's prefix is broken too, since what the template puts next
        # may complete it. Trailing whitespace is ignored, because templates often trim it.
        end = len(text.rstrip())
        for start in range(max(0, end - self._max_length), end):
            if text[start:end] in self._prefixes:
                cuts.add(start + 1)
        bounds = [0, *sorted(cuts), len(text)]
        return _BREAK.join(text[start:stop] for start, stop in pairwise(bounds))


def _trie_regex(texts: list[str]) -> str:
    """Makes a regex for any of some sorted texts, as a trie, so that thousands are as quick to try as one."""
    prefix = commonprefix(texts)  # noqa: RUF071 (these are not paths)
    if prefix == texts[0]:  # it starts all the others
        return re.escape(prefix)
    suffixes = [text[len(prefix) :] for text in texts]
    branches = [_trie_regex(list(group)) for _, group in groupby(suffixes, key=itemgetter(0))]
    return f"{re.escape(prefix)}(?:{'|'.join(branches)})"


def load_encoder(definition: dict[str, Any]) -> Any:
    """Loads the content of a tokenizer.json as an encoder that finds no control token in escaped text."""
    definition = _with_unescaping(definition)
    model = definition["model"]
    if "unk_id" not in model:  # only Unigram has this key, and older files do not state the model's type
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
    # Unigram matches all its pieces in the unescaped text, so those of control tokens must be blank. But the
    # library numbers added tokens by finding them in the model, so it first gets a model of those alone.
    added_ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    added_only = {"type": "WordLevel", "vocab": added_ids, "unk_token": ""}
    encoder = tokenizers.Tokenizer.from_str(json.dumps(definition | {"model": added_only}))
    controls = {token["content"] for token in definition["added_tokens"] if token["special"]}
    vocab = [("" if piece in controls else piece, score) for piece, score in model["vocab"]]
    encoder.model = tokenizers.models.Unigram(vocab, model["unk_id"], model.get("byte_fallback", False))
    return encoder


def _with_unescaping(definition: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a tokenizer.json like this one, whose normalizer first undoes the escaping."""
    normalizers = [
        {"type": "Replace", "pattern": {"String": old}, "content": new}
        for old, new in ((_BREAK, ""), (_LITERAL_MARKER, _MARKER))
    ]
    if definition.get("normalizer"):
        normalizers.append(definition["normalizer"])
    # Control tokens must be matched in the raw text, where the breaks still are.
    added_tokens = [
        token | {"normalized": False} if token["special"] else token
        for token in definition.get("added_tokens", [])
    ]
    normalizer = {"type": "Sequence", "normalizers": normalizers}
    return definition | {"normalizer": normalizer, "added_tokens": added_tokens}
