"""Records what PEFT computes with small random adapters, and what llama.cpp's converter makes of some.

It needs torch, transformers, peft and llama.cpp's source:
python -m tests.golden.adapters LLAMA_CPP
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file

from tests.golden.cases import CASES
from tests.golden.make import load
from tests.support import adapters, tiny
from tests.support.json_files import write_lines

QUERIES = ["q_proj"]
MORE_TOKENS = 320
# Each adapter's base, and its settings. "tokens" resizes the base's embedding first.
ADAPTERS = {
    "all-linear": ("llama", {"target_modules": "all-linear"}),
    "rslora": (
        "llama",
        {
            "target_modules": ["q_proj", "k_proj", "up_proj"],
            "use_rslora": True,
            "rank_pattern": {"k_proj": 5, r"layers\.1\.mlp\.up_proj": 1},
            "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 11, "proj": 100, "up_proj": 7},
        },
    ),
    "embedding-and-head": ("llama", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
    "biases": ("llama-biases", {"target_modules": QUERIES, "bias": "all"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wte"], "fan_in_fan_out": True}),
    "conv1d-whole": ("gpt2", {"target_modules": ["lm_head"], "modules_to_save": ["c_proj"]}),
    "tied-embedding": ("gemma3", {"target_modules": ["embed_tokens"]}),
    "tied-and-kept-so": ("gemma3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "norms-and-head": ("gemma3", {"target_modules": QUERIES, "modules_to_save": ["norm", "lm_head"]}),
    "new-tokens": (
        "gemma3",
        {"target_modules": QUERIES, "modules_to_save": ["embed_tokens", "lm_head"], "tokens": MORE_TOKENS},
    ),
    "new-tokens-untrained": ("gemma3", {"target_modules": QUERIES, "tokens": MORE_TOKENS}),
    "fused": ("phi3", {"target_modules": "all-linear"}),
    "delta-rule": ("qwen3_5", {"target_modules": "all-linear"}),
    "encoder": ("bert", {"target_modules": ["query", "value", "word_embeddings"]}),
    "experts": ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
}
CONVERTED = ("all-linear", "embedding-and-head", "experts")


def load_base(folder, case, tokens):
    model = load(folder, getattr(transformers, CASES[case].auto_class))
    if tokens:
        model.resize_token_embeddings(tokens)
    return model


def record(base, case, folder, tokens=None, **settings):
    """Has PEFT save an adapter, and returns what the tests need to write it again."""
    config = LoraConfig(r=2, lora_alpha=6, **settings)
    get_peft_model(load_base(base, case, tokens), config).save_pretrained(folder)
    saved = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    shapes = {key: values.shape for key, values in load_file(folder / "adapter_model.safetensors").items()}
    if settings["target_modules"] == ["w1", "w2", "w3"]:
        saved |= {"target_modules": ["w1", "w2", "w3"], "target_parameters": None}
        saved |= {"rank_pattern": {}, "alpha_pattern": {}}
        shapes = shapes_for_each_expert(case)
    if isinstance(saved["target_modules"], list):
        saved["target_modules"].sort()
    return {"base": case, "config": saved, "shapes": shapes}


def shapes_for_each_expert(case):
    """Lists the factors as PEFT saved them before transformers 5 fused the experts. It still reads those."""
    shapes = {}
    for name, (outputs, *inputs) in tiny.families()[case]["shapes"].items():
        if ".experts." in name:
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            shapes |= {f"{stem}.lora_A.weight": (2, *inputs), f"{stem}.lora_B.weight": (outputs, 2)}
    return shapes


def outputs_of(base, case, folder, tokens):
    """Runs the adapter unmerged. Returns a generator's logits, or an encoder's hidden states."""
    model = PeftModel.from_pretrained(load_base(base, case, tokens), folder).eval()
    output = model(input_ids=torch.tensor([adapters.TOKENS]), output_hidden_states=True)
    rows = output.logits if CASES[case].generates else output.hidden_states[-1]
    return rows[0].numpy()[adapters.SAMPLE]


def convert(source, base, folder, path):
    arguments = ["convert", str(folder), "--base", str(base), "--outfile", str(path), "--outtype", "f16"]
    with patch.object(sys, "argv", arguments):
        runpy.run_path(str(source / "convert_lora_to_gguf.py"), run_name="__main__")


def main(source):
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    adapters.DATA.mkdir(exist_ok=True)
    records = {}
    outputs = {}
    for name, (case, settings) in ADAPTERS.items():
        with tempfile.TemporaryDirectory() as temporary:
            base = tiny.write_model(Path(temporary) / "base", case)
            folder = Path(temporary) / name
            records[name] = record(base, case, folder, **settings)
            adapters.write_adapter(folder, saved=records[name])
            outputs[name] = outputs_of(base, case, folder, settings.get("tokens"))
            if name in CONVERTED:
                convert(source, base, folder, adapters.DATA / f"{name}.gguf")
    write_lines(adapters.DATA / "records.json", records)
    np.savez_compressed(adapters.DATA / "outputs.npz", **outputs)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
