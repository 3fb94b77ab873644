"""Small random LoRA adapters, written as PEFT saves them. tests/golden/adapters.py makes their records."""

import json
from functools import cache

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

DATA = tiny.GOLDEN / "data" / "adapters"
TOKENS = tiny.tokens(24)
SAMPLE = np.s_[2::3, ::10]  # the outputs that are recorded


@cache
def records():
    """Each adapter's base, adapter_config.json and tensor shapes. Do not change them."""
    return json.loads((DATA / "records.json").read_text())


def expected(name):
    """What PEFT computed."""
    with np.load(DATA / "outputs.npz") as outputs:
        return outputs[name]


def write_adapter(folder, name="all-linear", saved=None, **settings):
    """`saved` stands in for the adapter's record, and `settings` change its adapter_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    saved = saved or records()[name]
    tiny.write_json(folder / "adapter_config.json", saved["config"] | settings)
    tensors = {
        key: tiny.weight(key, shape) / (4 if ".lora_" in key else 1) for key, shape in saved["shapes"].items()
    }
    if saved["config"]["ensure_weight_tying"]:  # the head's factors are then the embedding's, transposed
        for own, other in ("AB", "BA"):
            factor = tensors[f"base_model.model.model.embed_tokens.lora_embedding_{other}"]
            tensors[f"base_model.model.lm_head.lora_{own}.weight"] = np.ascontiguousarray(factor.T)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder
