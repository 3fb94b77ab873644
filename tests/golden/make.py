"""Writes the expected values in this folder. It needs torch and transformers, which the tests do not.

Run it from the project's root:
python -m tests.golden.make [GROUP | real_models | real_encoders | distributions]...
A group is a file in cases/. With no argument, it writes everything.
"""

import json
import sys
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.golden.case import SIZES, TOKEN_IDS
from tests.golden.cases import GROUPS
from tests.support import sampling, tiny
from tests.support.json_files import write_lines
from tests.support.real import CHATS, GPT2, MINILM, PASSAGE, PROMPTS, QUERY, RERANKER, SMOLLM, TEXTS

EXPERT_SIZES = ("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size")
USUAL_SIZES = {*SIZES, *EXPERT_SIZES, "type_vocab_size"}


def load(name, kind=AutoModelForCausalLM):
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def random_model(name, case):
    """The model, and what the tests need to write it again."""
    kind = getattr(transformers, case.auto_class)
    config = AutoConfig.for_model(case.model_type, **deepcopy(TOKEN_IDS | case.settings))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        kind.from_config(config).save_pretrained(folder)
        saved = {
            "config": json.loads((folder / "config.json").read_text()),
            "shapes": {key: values.shape for key, values in load_file(folder / "model.safetensors").items()},
        }
        return load(tiny.write_model(folder, name, saved), kind), saved


def outputs_of(name, case, model):
    """A generator's logits, or an encoder's hidden states and its classifier's logits."""
    tokens = torch.tensor([tiny.tokens(50)])
    output = model(input_ids=tokens, output_hidden_states=True)
    rows = output.logits if case.generates else output.hidden_states[-1]
    outputs = {name: rows[0, :, ::10]}
    if not case.generates and "logits" in output:
        outputs[f"{name}.logits"] = output.logits[0]
    outputs |= {f"{name}.{key}": values for key, values in case.extras(model, tokens).items()}
    return {key: values.numpy() for key, values in outputs.items()}


def defaults_of(case):
    """A configuration of sizes alone, and the same as transformers fills it in."""
    settings = case.settings.get("text_config", case.settings)
    model_type = f"{case.model_type}_text" if "text_config" in case.settings else case.model_type
    stated = {key: value for key, value in settings.items() if key in USUAL_SIZES} | case.defaults
    # Where the padding token's id is a setting of the model, its default counts too.
    token_ids = {key: value for key, value in TOKEN_IDS.items() if key not in case.settings}
    filled = AutoConfig.for_model(model_type, **deepcopy(token_ids | stated))
    return {
        "stated": {"model_type": model_type, **stated},
        "filled": json.loads(filled.to_json_string()),
    }


def random_models(group):
    folder = tiny.GOLDEN / "data" / group
    folder.mkdir(parents=True, exist_ok=True)
    saved = {}
    expected = {}
    for name, case in GROUPS[group].items():
        model, saved[name] = random_model(name, case)
        expected |= outputs_of(name, case, model)
        if case.defaults is not None:
            saved[name]["defaults"] = defaults_of(case)
    write_lines(folder / "models.json", saved)
    path = folder / "outputs.npz"
    # Another CPU sums in another order, which is no reason to change a value.
    for name, values in (np.load(path) if path.exists() else {}).items():
        fresh = expected.get(name)
        if np.shape(fresh) == values.shape and np.allclose(fresh, values, rtol=0, atol=1e-5):
            expected[name] = values
    np.savez_compressed(path, **expected)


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
    write_lines(tiny.GOLDEN / "real.json", saved)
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


if __name__ == "__main__":
    parts = {group: partial(random_models, group) for group in GROUPS}
    parts |= {part.__name__: part for part in (real_models, real_encoders, distributions)}
    with torch.no_grad():
        for chosen in sys.argv[1:] or parts:
            parts[chosen]()
