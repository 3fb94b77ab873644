"""Digests which models answer a batch, so that a run is never resumed with others."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from octavo.model.loader import expand_user
from octavo.server.settings import EngineSettings, ModelSpec

# The settings that make a model another one. A run may be resumed with other threads, or less memory.
_IDENTITY = ("revision", "lora", "quantization", "tokenizer", "chat_template", "sampling_defaults", "mmproj")
_WEIGHT_SUFFIXES = (".safetensors", ".gguf")
# Training writes over a file and changes numbers all through it, so samples tell without reading gigabytes.
_SAMPLES = 64
_SAMPLE_BYTES = 4096


def models_digest(specs: Sequence[ModelSpec], on_demand: EngineSettings | None) -> str:
    """`on_demand` is the settings of the models that lines may name beyond these, if there can be any."""
    described = [_described((spec.source, *_identity(spec.settings))) for spec in specs]
    if on_demand is not None:
        described.append(_described(_identity(on_demand)))
    return sha256(json.dumps(described).encode()).hexdigest()[:8]


def _identity(settings: EngineSettings) -> tuple[Any, ...]:
    return tuple(getattr(settings, name) for name in _IDENTITY)


def _described(value: Any) -> Any:
    """Replaces each path, however it is spelt, with its real one and a digest of what is there."""
    if isinstance(value, tuple):
        return list(map(_described, value))
    if not (value and os.path.lexists(path := expand_user(value))):
        return value
    files = [path]
    if path.is_dir():
        files = sorted(each for each in path.glob("*") if each.suffix in _WEIGHT_SUFFIXES)
    return [os.path.realpath(path), *map(_sampled_digest, files)]


def _sampled_digest(path: Path) -> str:
    digest = sha256()
    if path.is_file():  # reading a pipe would empty it
        with suppress(OSError), path.open("rb") as file:  # loading the model will say what is wrong
            size = path.stat().st_size
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
