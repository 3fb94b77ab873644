"""Reads and writes the mmproj file, in which llama.cpp keeps a model's vision tower."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families import family_in_gguf
from octavo.model.families.towers import TOWERS, towers_for
from octavo.model.formats import other_parts
from octavo.model.formats.gguf import writer
from octavo.model.formats.gguf.container import read_container
from octavo.model.formats.gguf.reader import runnable
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

_PREFIX = "clip.vision."
_SETTINGS: dict[str, tuple[str, type]] = {
    "projection_dim": ("projection_dim", int),
    "image_size": ("image_size", int),
    "patch_size": ("patch_size", int),
    "hidden_size": ("embedding_length", int),
    "intermediate_size": ("feed_forward_length", int),
    "num_hidden_layers": ("block_count", int),
    "num_attention_heads": ("attention.head_count", int),
    "layer_norm_eps": ("attention.layer_norm_epsilon", float),
    "image_mean": ("image_mean", list),
    "image_std": ("image_std", list),
}


def may_have_tower(model: Path) -> bool:
    """Says whether Octavo runs any vision tower with the family of a GGUF model."""
    family = family_in_gguf(read_container(model)[0].text("general.architecture"))
    return family is not None and bool(towers_for(family.model_type))


def read(path: Path, text: Checkpoint) -> Checkpoint:
    """Reads the tower in an mmproj file, and refuses one that is not for this text model."""
    metadata, stored = read_container(path)
    if metadata.text("general.architecture", "") != "clip" or not metadata.flag(
        "clip.has_vision_encoder", False
    ):
        raise ModelError(path, "unsupported: it is no mmproj file with a vision tower")
    keys = metadata.under(_PREFIX)
    projector = keys.text("projector_type", metadata.text("clip.projector_type", "mlp"))
    if projector not in TOWERS:
        raise ModelError(path, f"unsupported vision tower {projector}")
    family = TOWERS[projector]
    width = text.config.size("hidden_size")
    if (
        family not in towers_for(text.config.text("model_type"))
        or keys.size("projection_dim", width) != width
    ):
        raise ModelError(path, f"is another model's vision tower, and does not fit {text.source.name}")
    table = {**_SETTINGS, **family.gguf_settings}
    config = family.settings(
        path, {name: keys.values.get(key) for name, (key, _) in table.items()}, text.config
    )
    is_audio = re.compile(other_parts.in_gguf(())[other_parts.AUDIO]).search
    tensors = {name: runnable(tensor) for name, tensor in stored.items() if not is_audio(name)}
    return Checkpoint(
        path, config, _with_mlps_named_rightly(tensors, config), text.vocabulary, Config(path, {})
    )


def _with_mlps_named_rightly(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Swaps `ffn_up` and `ffn_down` back, in the files of converters that had them the wrong way round."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    if down is None or down.rows == config.size("hidden_size"):
        return tensors
    swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_(up|down)", lambda part: swapped[part[0]], name): tensors[name] for name in tensors}


def write(tower: Checkpoint, name: str, path: Path, report: Callable[[int, int], object]) -> None:
    """Writes the file, and tells `report` the bytes of weights written so far and their total."""
    config = tower.config
    family = TOWERS[config.text("projector")]
    metadata: dict[str, Any] = {
        "general.type": "mmproj",
        "general.name": name,
        "general.quantization_version": 2,
        "clip.has_vision_encoder": True,
        "clip.projector_type": family.projector,
        "clip.use_gelu": True,
    }
    for key, value in writer.translated(config, {**_SETTINGS, **family.gguf_settings}).items():
        metadata[_PREFIX + key] = value
    writer.write_container(path, "clip", metadata, tower.tensors, report)
