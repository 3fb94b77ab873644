"""The parts that a checkpoint may have beside its text model."""

import re
from collections.abc import Collection, Mapping, Sequence

VISION = "vision tower"
AUDIO = "audio tower"
DRAFT = "draft head"

# The start of the names of each part's tensors.
HUGGING_FACE = {
    VISION: r"^(model\.)?(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector"
    r"|connector)\.",
    AUDIO: r"^(model\.)?(audio_tower|embed_audio)\.",
    DRAFT: r"^(model\.)?mtp\.",
}


def in_gguf(draft_layers: Collection[int]) -> dict[str, str]:
    """Gives the same patterns for a GGUF, whose draft head may be the layers after the model's own."""
    draft = ["mtp", *(rf"blk\.{layer}" for layer in draft_layers)]
    return {VISION: r"^(v|mm(?!\.a\.))\.", AUDIO: r"^(mm\.)?a\.", DRAFT: rf"^({'|'.join(draft)})\."}


def parts_among(names: Collection[str], patterns: Mapping[str, str]) -> tuple[str, ...]:
    """Finds the parts that these tensors belong to, if any."""
    return tuple(part for part, pattern in patterns.items() if any(map(re.compile(pattern).search, names)))


def notes_on(unread: Sequence[str], *, sees: bool = False) -> list[str]:
    """Tells the user which parts are left unread, if any. `sees` says that the vision tower is loaded."""
    if not unread:
        return []
    listed = f"{', '.join(unread[:-1])} and {unread[-1]} are" if len(unread) > 1 else f"{unread[0]} is"
    return [f"{'' if sees else 'Octavo runs the text model alone. '}Its {listed} not loaded."]
