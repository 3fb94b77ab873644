"""SentencePiece's precompiled charsmap: its rules of normalization, such as NFKC, compiled into a trie.

The bytes are the trie's size, the trie as a double array of 32-bit units, and then the replacement texts.
"""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from octavo.model.errors import ModelError

_VALUE_FLAG = 1 << 31  # the unit holds the offset of a replacement, and is not a node
_LEAF_FLAG = 1 << 8  # a rule ends at this node


def normalizer_section(charsmap: bytes, source: Path) -> dict[str, Any]:
    """Writes the tokenizer.json normalizer that applies a charsmap. Errors name `source`."""
    if not _stays_in_bounds(charsmap):
        raise ModelError(source, "damaged: the tokenizer's precompiled charsmap points outside itself")
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}


def charsmap_in(normalizer: dict[str, Any] | None) -> bytes:
    """Returns the charsmap in the "normalizer" section of a tokenizer.json, or no bytes if it has none."""
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    return base64.b64decode(next(filter(None, (step.get("precompiled_charsmap") for step in steps)), ""))


def _stays_in_bounds(charsmap: bytes) -> bool:
    """Checks every link of the trie. The library would panic only when some request's text followed one."""
    trie_bytes = int.from_bytes(charsmap[:4], "little")
    if trie_bytes % 4 or not 0 < trie_bytes < len(charsmap) - 4:
        return False
    units = np.frombuffer(charsmap, "<u4", trie_bytes // 4, offset=4).astype(np.int64)
    replacements = np.frombuffer(charsmap, np.uint8, offset=4 + trie_bytes)
    is_node = units < _VALUE_FLAG
    # A node's child for a byte is at `base ^ byte`. Bit 9 says that the offset is in units of 256.
    offsets = (units >> 10) << np.where(units & (1 << 9), 8, 0)
    bases = np.arange(len(units)) ^ offsets
    if not is_node[0] or (bases[is_node] | 0xFF).max() >= len(units):
        return False
    starts = units[bases[is_node & (units & _LEAF_FLAG != 0)]] & ~_VALUE_FLAG
    if (starts >= len(replacements)).any():
        return False
    return not (replacements[starts] & 0xC0 == 0x80).any()  # none starts inside a UTF-8 character
