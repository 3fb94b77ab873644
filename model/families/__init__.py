"""The model families that Octavo runs. Each has a file with its `Family` records, and knows no back end."""

from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

from octavo.model.errors import ModelError
from octavo.model.families.family import Family
from octavo.model.families.layers.heads import with_dense_modules
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config

# A family's file is any below this folder that has a list named FAMILIES.
FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in walk_packages(__path__, f"{__name__}.")
    for family in getattr(import_module(module.name), "FAMILIES", ())
}


def family_of(config: Config) -> Family:
    """Finds the family that `model_type` names, or whose text model it wraps. Refuses any other."""
    model_type = config.text("model_type")
    for family in FAMILIES.values():
        if model_type == family.model_type or model_type in family.huggingface.wrappers:
            return family
    raise unsupported_architecture(config.source, model_type)


def family_in_gguf(architecture: object) -> Family | None:
    """Finds the family that a GGUF's `general.architecture` names.

    Where families share an architecture, it is the first, by the paths of their files.
    """
    for family in FAMILIES.values():
        if architecture is not None and architecture in (family.gguf.architecture, *family.gguf.variants):
            return family
    return None


def unsupported_architecture(source: Path, name: str) -> ModelError:
    cause = f"unsupported architecture {name}; the supported ones are listed in Octavo's docs/models.md"
    return ModelError(source, cause)


def build_plan(checkpoint: Checkpoint) -> Plan:
    """Builds a checkpoint's plan, and refuses the checkpoint if the plan does not account for all of it."""
    plan = with_dense_modules(family_of(checkpoint.config).build(checkpoint), checkpoint)
    if plan.causal and not checkpoint.config.flag("is_causal", True):
        raise ModelError(checkpoint.config.source, "unsupported: a decoder with bidirectional attention")
    # A weight that is left over means another model than the plan computes, and so text that is subtly wrong.
    if unused := checkpoint.unused():
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        cause = f"unsupported: its architecture and configuration have no use for {unused[0].name}{more}"
        raise ModelError(checkpoint.source, cause)
    return plan
