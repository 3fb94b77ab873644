"""The record that holds all that is particular to a vision tower.

Whatever the format, a tower's checkpoint has the tensors of llama.cpp's mmproj file. Its settings are spelt
as in config.json's `vision_config`, and also have:

    projector                the record's name
    projection_dim           the decoder's width
    image_mean, image_std    one number for each channel
    resample                 Pillow's number for the filter, if the image processor states one
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from octavo.model.families.family import TensorFix
from octavo.model.vision import Vision
from octavo.model.weights.checkpoint import Checkpoint, Config


@dataclass(frozen=True, kw_only=True)
class TowerFamily:
    projector: str  # as an mmproj file states it
    wrappers: tuple[str, ...]  # each `model_type` of a whole model that has this tower
    decoders: tuple[str, ...]  # each `model_type` of a text model that it serves
    # Takes the most tokens that an image may have, or None for the model's usual limit.
    build: Callable[[Checkpoint, int | None], Vision]
    # What is assumed of a setting that neither format states.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Given the whole model's config.json, its `vision_config` and the image processor's settings, returns the
    # settings that must be added or changed. None leaves one to the defaults.
    read_config: Callable[[Config, Config, Config], Mapping[str, Any]]
    # Turns a saved tensor's name into GGUF's. Each regular expression is replaced in turn.
    renames: Mapping[str, str]
    # Does to the renamed tensors what llama.cpp's converter does.
    fix_tensors: TensorFix = lambda tensors, config: tensors
    # Maps a setting to its key after "clip.vision." and its type, beyond the usual ones.
    gguf_settings: Mapping[str, tuple[str, type]] = field(default_factory=dict)

    def settings(self, source: Path, stated: Mapping[str, Any], text: Config) -> Config:
        """Completes the settings that a file states. `text` has those of the text model."""
        values = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "layer_norm_eps": 1e-6, **self.defaults}
        values |= {key: value for key, value in stated.items() if value is not None}
        return Config(
            source, values | {"projector": self.projector, "projection_dim": text.size("hidden_size")}
        )
