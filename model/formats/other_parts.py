"""The parts that a checkpoint may have beside its text model, which Octavo leaves unread."""

import re
from collections.abc import Collection, Mapping

VISION = "vision tower"
_AUDIO = "audio tower"
_DRAFT = "draft head"

# The start of the names of each part's tensors.
HUGGING_FACE = {
    VISION: r"^(model\.)?(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector)\.",
    _AUDIO: r"^(model\.)?(audio_tower|embed_audio)\.",
    _DRAFT: r"^(model\.)?mtp\.",
}


def in_gguf(draft_layers: Collection[int]) -> dict[str, str]:
    """Gives the same patterns for a GGUF, whose draft head may be the layers after the model's own."""
    draft = ["mtp", *(rf"blk\.{layer}" for layer in draft_layers)]
    return {VISION: r"^(v|mm(?!\.a\.))\.", _AUDIO: r"^(mm\.)?a\.", _DRAFT: rf"^({'|'.join(draft)})\."}


def notes_on(names: Collection[str], patterns: Mapping[str, str]) -> list[str]:
    """Tells the user which of the parts these tensors belong to, if any."""
    parts = [part for part, pattern in patterns.items() if any(map(re.compile(pattern).search, names))]
    if not parts:
        return []
    listed = f"{', '.join(parts[:-1])} and {parts[-1]} are" if len(parts) > 1 else f"{parts[0]} is"
    return [f"Octavo runs the text model alone. Its {listed} not loaded."]
