"""Writes the modules that sentence-transformers applies after a transformer."""

import zlib

import numpy as np
from safetensors.numpy import save_file

from tests.support.json_files import write_json

MEAN = ("Pooling", {"word_embedding_dimension": 96, "pooling_mode_mean_tokens": True})
NORMALIZE = ("Normalize", None)


def dense(inputs, outputs, activation, bias):
    place = "linear" if activation == "Identity" else "activation"
    function = f"torch.nn.modules.{place}.{activation}"
    return "Dense", {
        "in_features": inputs,
        "out_features": outputs,
        "bias": bias,
        "activation_function": function,
    }


def write_modules(folder, *modules):
    """Each module is its class's name and its settings. A Dense gets random weights."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, settings) in enumerate(modules, 1):
        path = folder / f"{number}_{kind}"
        entry = {"idx": number, "name": str(number), "path": path.name}
        listed.append(entry | {"type": f"sentence_transformers.models.{kind}"})
        if settings is not None:
            path.mkdir(exist_ok=True)
            write_json(path / "config.json", settings)
        if kind == "Dense":
            save_file(_dense_weights(path.name, settings), path / "model.safetensors")
    write_json(folder / "modules.json", listed)
    return folder


def _dense_weights(seed, settings):
    random = np.random.RandomState(zlib.crc32(seed.encode()))
    shapes = {"linear.weight": (settings["out_features"], settings["in_features"])}
    if settings["bias"]:
        shapes["linear.bias"] = (settings["out_features"],)
    return {name: random.randint(-8, 9, shape).astype(np.float32) / 32 for name, shape in shapes.items()}
