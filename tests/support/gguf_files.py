"""Writes a small random model as llama.cpp's converter did, which golden/converted.json records."""

import hashlib
import json
import re

import gguf
import numpy as np

from tests.support import tiny

_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)(\..*)")
AS_OCTAVO_0_1 = {"general.name": "tiny", "general.quantization_version": 2}  # its only general keys


def converted():
    """By case. One whose name ends in +fused was converted with --fuse-qkv."""
    return json.loads((tiny.GOLDEN / "converted.json").read_text())


def settings_of(reader):
    """A file's architecture, and the keys under its name."""
    architecture = reader.fields["general.architecture"].contents()
    keys = [key for key in reader.fields if key.startswith(f"{architecture}.")]
    return {"general.architecture": architecture} | {key: reader.fields[key].contents() for key in keys}


def digest_of(reader):
    """Of the names, shapes and bytes of a file's weights."""
    digest = hashlib.sha256()
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name):
        if not tensor.name.startswith("rope_"):
            digest.update(f"{tensor.name} {tensor.data.shape}".encode())
            digest.update((tensor.data + 0).tobytes())  # adding 0 turns -0 into 0
    return digest.hexdigest()[:16]


def interleaved(values, head_size):
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def write_gguf(path, case="llama", kind="F32", split=0, **overrides):
    """An override's key may start with {arch}, and a value of None leaves the key out."""
    record = converted()[case]
    keys = record["settings"] | vocabulary_keys({})
    architecture = keys.pop("general.architecture")
    keys |= {key.replace("{arch}", architecture): value for key, value in overrides.items()}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", architecture), split_max_tensors=split)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = _tensors(case.removesuffix("+fused"), architecture)
    if case.endswith("+fused"):
        tensors = _fused(tensors)
    tensors |= {name: np.array(values, np.float32) for name, values in record["rope"].items()}
    for name, values in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(case, architecture):
    saved = tiny.families()[case]
    config = saved["config"]
    number = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    layers = next(config[key] for key in ("num_hidden_layers", "n_layer", "n_layers") if key in config)
    names = gguf.get_tensor_name_map(number, layers)
    tensors = {}
    experts = {}
    for name, shape in saved["shapes"].items():
        values = tiny.weight(name, shape, architecture)
        if architecture in ("llama", "granite", "smollm3") and re.search(r"\.[qk]_proj\.", name):
            values = interleaved(values, config["head_dim"])
        if architecture == "gpt2" and ".c_" in name:
            values = np.ascontiguousarray(values.T)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        if "roberta" in case and "position_embeddings" in name:
            values = values[config["pad_token_id"] + 1 :]
        if architecture == "bert":
            name = re.sub(r"^(roberta|distilbert)\.", "", name)
            name = re.sub(r"^classifier\.(weight|bias)", r"classifier.out_proj.\1", name)
        if expert := _EXPERT.fullmatch(name):
            stack = expert[1] + expert[3]
            if architecture == "llama":  # the package knows Mixtral's experts by Mistral's own names
                stack = stack.removeprefix("model.").replace("block_sparse_moe", "feed_forward")
            experts.setdefault(stack, {})[int(expert[2])] = values
        elif not name.startswith("pooler."):
            tensors[name] = values
    tensors |= {name: np.stack([each[n] for n in sorted(each)]) for name, each in experts.items()}
    return {names.get_name(name, (".weight", ".bias")): values for name, values in tensors.items()}


def _fused(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    return tensors


def vocabulary_keys(added):
    """The small tokenizer's keys, with more pieces. `added` gives the type of each."""
    keys = gguf.Keys.Tokenizer
    made = tiny.tokenizer()
    pieces = [made.id_to_token(token) for token in range(made.get_vocab_size())]
    types = [gguf.TokenType.CONTROL if p in tiny.CONTROL_TOKENS else gguf.TokenType.NORMAL for p in pieces]
    pieces += added
    types += added.values()
    padding = [f"[PAD{token}]" for token in range(len(pieces), tiny.VOCAB_SIZE)]
    return {
        keys.MODEL: "gpt2",
        keys.PRE: "gpt-2",
        keys.LIST: pieces + padding,
        keys.TOKEN_TYPE: [int(each) for each in types + [gguf.TokenType.UNUSED] * len(padding)],
        keys.MERGES: [" ".join(pair) for pair in tiny.MERGES],
        keys.BOS_ID: 0,
        keys.EOS_ID: 2,
        keys.CHAT_TEMPLATE: tiny.CHATML,
    }
