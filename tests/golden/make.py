"""Writes the expected values in this folder. It needs torch and transformers, which the tests do not.

Run it from the project's root: python -m tests.golden.make [random_models | real_models | ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import sampling, tiny
from tests.support.real import CHATS, GPT2, MINILM, PASSAGE, PROMPTS, QUERY, RERANKER, SMOLLM, TEXTS

SIZES = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
# A usual epsilon is lost among activations of this size, and so a wrong one would be too.
EPSILON = 0.003
SMALL = SIZES | {"rms_norm_eps": EPSILON}
TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
GPT2_SIZES = {"vocab_size": tiny.VOCAB_SIZE, "n_embd": 96, "n_layer": 2, "n_head": 2, "n_positions": 256}
SMALL_GPT2 = GPT2_SIZES | {"layer_norm_epsilon": EPSILON}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CASES = {
    "llama": ("llama", SIZES | {"tie_word_embeddings": True}),
    "llama-biases": (
        "llama",
        # Llama has no sliding window, whatever its configuration says.
        SMALL | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1, "sliding_window": 13},
    ),
    "llama-linear-rope": ("llama", SMALL | rope("linear", factor=4.0)),
    "llama-llama3-rope": ("llama", SMALL | rope("llama3", factor=8.0, **LLAMA3)),
    "gpt2": ("gpt2", SMALL_GPT2),
    "gpt2-odd-sizes": (
        "gpt2",
        SMALL_GPT2
        | {"n_embd": 70, "n_inner": 99, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    ),
}
SLIDING = SMALL | {"sliding_window": 13}
EXPERTS = {"num_experts_per_tok": 2}
GEMMA = SLIDING | {"query_pre_attn_scalar": 32}
PHI = {key: value for key, value in SLIDING.items() if key != "head_dim"} | {
    "hidden_size": 128,
    "original_max_position_embeddings": 32,
}
LONGROPE = {
    f"{length}_factor": [1 + n * step for n in range(12)] for length, step in (("short", 0.1), ("long", 0.7))
}
LAYERED_ROPE = {
    "full_attention": rope("linear", factor=8.0),
    "sliding_attention": rope("default", rope_theta=50.0),
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
CASES |= {
    # transformers ignores `attn_factor`, which some published configurations have.
    "llama-yarn": ("llama", SMALL | rope("yarn", **YARN, attn_factor=0.878)),
    "llama-yarn-ramp": ("llama", SMALL | rope("yarn", **YARN, beta_fast=4.0, beta_slow=0.5, truncate=False)),
    "llama-yarn-magnitude": ("llama", SMALL | rope("yarn", **YARN, attention_factor=0.9)),
    "llama-yarn-mscale": (
        "llama",
        # So long an original context that the usual ramp starts after the first pair.
        SMALL
        | rope("yarn", factor=4.0, original_max_position_embeddings=1024, mscale=2.0, mscale_all_dim=0.5),
    ),
    "smollm3": ("smollm3", SMALL | {"num_hidden_layers": 4}),
    "smollm3-listed": ("smollm3", SMALL | {"no_rope_layers": [0, 1]}),
    "smollm3-sliding": ("smollm3", SLIDING | {"no_rope_layer_interval": 2, "use_sliding_window": True}),
    "mistral": ("mistral", SMALL),
    "mistral-sliding": ("mistral", SLIDING),
    "mixtral": ("mixtral", SMALL | EXPERTS | {"num_local_experts": 4}),
    "qwen2": ("qwen2", SMALL | {"hidden_size": 128}),
    "qwen2-sliding": ("qwen2", SLIDING | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", SMALL),
    "qwen3-moe": (
        "qwen3_moe",
        SMALL | EXPERTS | {"num_experts": 5, "moe_intermediate_size": 64, "norm_topk_prob": True},
    ),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        SMALL | EXPERTS | {"num_experts": 3, "moe_intermediate_size": 36, "mlp_only_layers": [0]},
    ),
    "gemma": ("gemma", SMALL),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0}),
    "gemma2-scalar": ("gemma2", GEMMA | {"query_pre_attn_scalar": 24, "hidden_activation": "gelu"}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "num_hidden_layers": 6,
            "rope_parameters": {k: v["rope_parameters"] for k, v in LAYERED_ROPE.items()},
        },
    ),
    "granite": (
        "granite",
        SMALL
        | {
            "hidden_size": 128,
            "embedding_multiplier": 12.0,
            "attention_multiplier": 0.1,
            "residual_multiplier": 0.3,
            "logits_scaling": 8.0,
        },
    ),
    "olmo2": ("olmo2", SMALL | {"hidden_size": 128}),
    "phi3": ("phi3", PHI),
    "phi3-longrope": ("phi3", PHI | rope("longrope", partial_rotary_factor=0.75, **LONGROPE)),
}
BERT_SIZES = {key: value for key, value in SIZES.items() if key not in ("head_dim", "num_key_value_heads")}
BERT = BERT_SIZES | {"layer_norm_eps": EPSILON}
ROBERTA = BERT | {"type_vocab_size": 1, "pad_token_id": 1}
DISTILBERT_SIZES = {"dim": 96, "hidden_dim": 160, "n_layers": 2, "n_heads": 4}
DISTILBERT = DISTILBERT_SIZES | {"vocab_size": tiny.VOCAB_SIZE, "max_position_embeddings": 256}
LABELS = {"id2label": {0: "low", 1: "middle", 2: "high"}}
ENCODERS = {
    "bert": ("bert", BERT),
    "bert-classifier": ("bert", BERT | LABELS),
    "roberta": ("roberta", ROBERTA),
    "roberta-classifier": ("roberta", ROBERTA | LABELS | {"type_vocab_size": 2, "pad_token_id": 0}),
    "xlm-roberta": ("xlm-roberta", ROBERTA),
    "xlm-roberta-classifier": ("xlm-roberta", ROBERTA | LABELS),
    "distilbert": ("distilbert", DISTILBERT),
    "distilbert-classifier": ("distilbert", DISTILBERT | LABELS),
}


def load(name, kind=AutoModelForCausalLM):
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def random_model(family, settings, kind=AutoModelForCausalLM):
    """The model, and what the tests need to write it again."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        kind.from_config(AutoConfig.for_model(family, **TOKEN_IDS | settings)).save_pretrained(folder)
        shapes = {name: values.shape for name, values in load_file(folder / "model.safetensors").items()}
        tiny.write_weights(folder, shapes, family)
        return load(folder, kind), {
            "config": json.loads((folder / "config.json").read_text()),
            "shapes": shapes,
        }


def random_models():
    saved = {}
    expected = {}
    tokens = tiny.tokens(50)
    for case, (family, settings) in CASES.items():
        model, saved[case] = random_model(family, settings)
        expected[case] = logits(model, tokens)[:, ::10].numpy()
        if case == "phi3-longrope":
            expected[f"{case}.short"] = logits(model, tokens[:30])[:, ::10].numpy()
        if case == "llama":
            expected[f"{case}.hidden"] = model.model(torch.tensor([tokens])).last_hidden_state[0].numpy()
    for case, (family, settings) in ENCODERS.items():
        classifies = "id2label" in settings
        kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
        model, saved[case] = random_model(family, settings, kind)
        output = model(torch.tensor([tokens]), output_hidden_states=True)
        expected[case] = output.hidden_states[-1][0, :, ::10].numpy()
        if "logits" in output:
            expected[f"{case}.logits"] = output.logits[0].numpy()
    write_lines("families.json", saved)
    # Another CPU sums in another order, which is no reason to change a value.
    for case, values in np.load(tiny.GOLDEN / "families.npz").items():
        fresh = expected.get(case)
        if np.shape(fresh) == values.shape and np.allclose(fresh, values, rtol=0, atol=1e-5):
            expected[case] = values
    np.savez_compressed(tiny.GOLDEN / "families.npz", **expected)


def defaults():
    """For each family: a configuration of sizes alone, and the same as transformers fills it in."""
    sizes = {*SIZES, *GPT2_SIZES, "num_experts", "num_local_experts", "moe_intermediate_size", *EXPERTS}
    sizes |= {*DISTILBERT_SIZES, "type_vocab_size"}
    switches = {"qwen2-sliding": {"use_sliding_window": True, "max_window_layers": 1}}
    cases = CASES | ENCODERS
    saved = {}
    for case in [*(case for case in cases if "-" not in case), "qwen3-moe", "xlm-roberta", *switches]:
        family, settings = cases[case]
        stated = {key: value for key, value in settings.items() if key in sizes} | switches.get(case, {})
        # Where the padding token's id is a setting of the model, its default counts too.
        token_ids = {key: value for key, value in TOKEN_IDS.items() if key not in settings}
        filled = AutoConfig.for_model(family, **stated, **token_ids).to_diff_dict()
        saved[case] = {"stated": {"model_type": family, **stated}, "filled": filled}
    write_lines("defaults.json", saved)


def real_encoders():
    def inputs(name, *texts):
        return transformers.AutoTokenizer.from_pretrained(name)(*texts, return_tensors="pt")

    embedder = load(MINILM, transformers.AutoModel)
    ranker = load(RERANKER, transformers.AutoModelForSequenceClassification)
    means = [embedder(**inputs(MINILM, text)).last_hidden_state[0].mean(0) for text in TEXTS[:4]]
    scores = [ranker(**inputs(RERANKER, QUERY, text)).logits[0, 0] for text in TEXTS[:4]]
    np.savez_compressed(
        tiny.GOLDEN / "encoders.npz", means=torch.stack(means).numpy(), scores=torch.stack(scores).numpy()
    )


def real_models():
    saved = {}
    expected = {}
    for name in (SMOLLM, GPT2):
        # AutoTokenizer would drop the splitting of digits that SmolLM2's tokenizer.json asks for.
        model = load(name)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
        saved[name] = info = {"ids": [tokenizer.encode(text) for text in TEXTS], "greedy": []}
        for prompt in PROMPTS:
            inputs = tokenizer(prompt, return_tensors="pt")
            output = model.generate(**inputs, max_new_tokens=24, do_sample=False)[
                0, inputs.input_ids.shape[1] :
            ]
            info["greedy"].append(tokenizer.decode(output, skip_special_tokens=True))
        if tokenizer.chat_template:
            rendered = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, return_dict=True)
            info["chats"] = rendered["input_ids"]
        top = logits(model, tokenizer.encode(PASSAGE)).log_softmax(-1).topk(32)
        key = name.partition("/")[2]
        expected[f"{key}.tokens"] = top.indices.int().numpy()
        expected[f"{key}.logprobs"] = top.values.numpy()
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
        for part in (random_models, defaults, real_models, real_encoders, distributions):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part()
