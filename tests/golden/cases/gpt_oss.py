"""gpt-oss, with its experts as floats and in MXFP4."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.golden.case import EVERY_BACKEND, SLIDING, Case, rope
from tests.support.json_files import edit_json

YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64, beta_fast=4.0, truncate=False)
GPT_OSS = SLIDING | YARN | {"intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 3}


def past_the_clamps(name, values):
    """Makes gates and ups so large that the clamps at 7 show, and keeps the layer's output as it was."""
    return values * {"gate_up_proj": 4, "down_proj": 1 / 8}.get(name.rpartition(".")[2], 1)


def with_mxfp4_experts(folder):
    """Replaces the experts' matrices with random blocks, as the published checkpoints hold them."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    random = np.random.RandomState(0)
    for name in sorted(name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = random.randint(0, 256, (*shape, 16), np.uint8)
        tensors[f"{name}_scales"] = random.randint(120, 124, shape, np.uint8)
    save_file(tensors, path, {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "dequantize": True})


CASES = {
    "gpt-oss": Case("gpt_oss", GPT_OSS, tweak=past_the_clamps, backends=EVERY_BACKEND, defaults={}),
    # The cpu back end rounds the inputs of quantized weights, so test_gpt_oss.py holds it to a wider bound.
    "gpt-oss-mxfp4": Case(
        "gpt_oss",
        GPT_OSS | {"num_local_experts": 3, "num_experts_per_tok": 2},
        prepare=with_mxfp4_experts,
        backends=("numpy", "webgpu"),
    ),
    "gpt-oss-constants": Case(
        "gpt_oss",
        GPT_OSS | rope("default") | {"swiglu_alpha": 1.2, "swiglu_limit": 1.5, "attention_bias": False},
        backends=("numpy",),
        conversions={},
        export="refused",
    ),
}
