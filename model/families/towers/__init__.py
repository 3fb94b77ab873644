"""The vision towers that Octavo runs. Each has a file with its `TowerFamily` record and image processor."""

from octavo.model.errors import ModelError
from octavo.model.families.towers import gemma3, gemma4, qwen3_vl, smolvlm
from octavo.model.families.towers.family import TowerFamily
from octavo.model.vision import Vision
from octavo.model.weights.checkpoint import Checkpoint

TOWERS: dict[str, TowerFamily] = {
    tower.projector: tower for module in (gemma3, gemma4, qwen3_vl, smolvlm) for tower in module.TOWERS
}


def towers_for(model_type: str) -> list[TowerFamily]:
    """Lists the towers that a text model of this family can take images from."""
    return [tower for tower in TOWERS.values() if model_type in tower.decoders]


def build_vision(checkpoint: Checkpoint, max_tokens: int | None) -> Vision:
    """Builds a tower's plan, and refuses the checkpoint if the plan does not account for all of it."""
    vision = TOWERS[checkpoint.config.text("projector")].build(checkpoint, max_tokens)
    if unused := checkpoint.unused():
        raise ModelError(checkpoint.source, f"unsupported: its vision tower has no use for {unused[0].name}")
    return vision
