"""Writes the expected values in this folder. It needs torch and transformers, which the tests do not.

Run it from the project's root: python -m tests.golden.make
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import sampling, tiny
from tests.support.real import CHATS, GPT2, PASSAGE, PROMPTS, SMOLLM, TEXTS

SMALL = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
GPT2_SIZES = {"vocab_size": tiny.VOCAB_SIZE, "n_embd": 96, "n_layer": 2, "n_head": 2, "n_positions": 256}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CASES = {
    "llama": ("llama", SMALL | {"tie_word_embeddings": True}),
    "llama-biases": ("llama", SMALL | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "llama-linear-rope": ("llama", SMALL | rope("linear", factor=4.0)),
    "llama-llama3-rope": ("llama", SMALL | rope("llama3", factor=8.0, **LLAMA3)),
    "gpt2": ("gpt2", GPT2_SIZES),
    "gpt2-odd-sizes": (
        "gpt2",
        GPT2_SIZES | {"n_embd": 70, "n_inner": 99, "scale_attn_by_inverse_layer_idx": True},
    ),
}


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def random_models():
    saved, expected = {}, {}
    for case, (family, settings) in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            config = AutoConfig.for_model(family, **settings, **TOKEN_IDS)
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            shapes = {name: values.shape for name, values in load_file(folder / "model.safetensors").items()}
            tiny.write_weights(folder, shapes)
            saved[case] = {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}
            expected[case] = logits(load(folder), tiny.tokens(50))[:, ::10].numpy()
    write_lines("families.json", saved)
    np.savez_compressed(tiny.GOLDEN / "families.npz", **expected)


def real_models():
    saved, expected = {}, {}
    for name in (SMOLLM, GPT2):
        # AutoTokenizer would drop the splitting of digits that SmolLM2's tokenizer.json asks for.
        model, tokenizer = load(name), PreTrainedTokenizerFast.from_pretrained(name)
        saved[name] = facts = {"ids": [tokenizer.encode(text) for text in TEXTS], "greedy": []}
        for prompt in PROMPTS:
            inputs = tokenizer(prompt, return_tensors="pt")
            output = model.generate(**inputs, max_new_tokens=24, do_sample=False)[
                0, inputs.input_ids.shape[1] :
            ]
            facts["greedy"].append(tokenizer.decode(output, skip_special_tokens=True))
        if tokenizer.chat_template:
            rendered = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, return_dict=True)
            facts["chats"] = rendered["input_ids"]
        top = logits(model, tokenizer.encode(PASSAGE)).log_softmax(-1).topk(32)
        key = name.partition("/")[2]
        expected[f"{key}.tokens"], expected[f"{key}.logprobs"] = top.indices.int().numpy(), top.values.numpy()
    write_lines("real.json", saved)
    np.savez_compressed(tiny.GOLDEN / "real.npz", **expected)


def distributions():
    steps = {  # in the order that `generate` applies them
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    expected = {}
    for case, settings in sampling.SETTINGS.items():
        chain = transformers.LogitsProcessorList(
            steps[key](settings[key]) for key in steps if key in settings
        )
        expected[case] = (
            chain(torch.tensor([sampling.PROMPT]), torch.tensor(sampling.logits())[None])[0]
            .softmax(-1)
            .numpy()
        )
    np.savez_compressed(tiny.GOLDEN / "sampling.npz", **expected)


def write_lines(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (tiny.GOLDEN / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with torch.no_grad():
        random_models()
        real_models()
        distributions()
