"""Reads the vision tower of a folder that transformers saved, and its image processor's settings."""

import re
from pathlib import Path
from typing import Any

from octavo.model.errors import ModelError
from octavo.model.families.towers import towers_for
from octavo.model.formats import other_parts
from octavo.model.formats.files import optional_json, read_json
from octavo.model.formats.huggingface import safetensors
from octavo.model.formats.huggingface.reader import weight_files
from octavo.model.weights.checkpoint import Checkpoint, Config

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_OTHER_TENSORS = re.compile(rf"^(?!{other_parts.HUGGING_FACE[other_parts.VISION]})|\.position_ids$")


def read_tower(text: Checkpoint) -> Checkpoint:
    """Reads the tower that was saved with a text model."""
    folder = text.source
    model = Config(folder / "config.json", read_json(folder / "config.json"))
    model_type = model.text("model_type")
    towers = towers_for(text.config.text("model_type"))
    family = next((tower for tower in towers if model_type in tower.wrappers), None)
    if family is None:
        raise ModelError(folder, f"unsupported vision tower {model_type}")
    tower = model.section("vision_config")
    processor = _processor_settings(folder)
    stated = {**tower.values, **_pixel_settings(processor), **family.read_config(model, tower, processor)}
    config = family.settings(model.source, stated, text.config)
    tensors = {}
    for file in weight_files(folder):
        for name, tensor in safetensors.read_tensors(file, _OTHER_TENSORS).items():
            if not tensor.type.is_float:
                raise safetensors.unsupported_type(folder, tensor.type.name, name)
            name = name.removeprefix("model.")
            for pattern, replacement in family.renames.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor
    return Checkpoint(
        folder, config, family.fix_tensors(tensors, config), text.vocabulary, Config(folder, {})
    )


def _processor_settings(folder: Path) -> Config:
    """Reads the image processor's settings, which version 5 of transformers moved into the second file."""
    own_file, shared_file = (optional_json(folder / name) for name in PROCESSOR_FILES)
    return shared_file.section("image_processor") if "image_processor" in shared_file else own_file


def _pixel_settings(processor: Config) -> dict[str, Any]:
    settings = {key: processor.values.get(key) for key in ("image_mean", "image_std", "resample")}
    if not processor.flag("do_normalize", True):
        settings |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    return settings
