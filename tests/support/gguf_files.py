"""Writes a small random model as llama.cpp's converter would, with the gguf package's own tensor names."""

import gguf
import numpy as np

from tests.support import tiny


def interleaved(values, head_size):
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def write_gguf(path, case="llama", kind="F32", split=0, **overrides):
    saved = tiny.families()[case]
    config, family = saved["config"], saved["config"]["model_type"]
    writer = gguf.GGUFWriter(path, family, split_max_tensors=split)
    for key, value in (_settings(config) | _tokenizer() | overrides).items():
        if value is not None:
            writer.add_key_value(key.replace("{arch}", family), value, gguf.GGUFValueType.get_type(value))
    architecture = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, 2)
    for name, shape in saved["shapes"].items():
        values = tiny.weight(name, shape)
        if ".q_proj." in name or ".k_proj." in name:
            values = interleaved(values, config["head_dim"])
        if family == "gpt2" and ".c_" in name:
            values = np.ascontiguousarray(values.T)
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        name = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _settings(config):
    keys, rope = gguf.Keys, config.get("rope_parameters", {})
    return {
        keys.LLM.CONTEXT_LENGTH: config.get("max_position_embeddings") or config["n_positions"],
        keys.LLM.EMBEDDING_LENGTH: config.get("hidden_size") or config["n_embd"],
        keys.LLM.BLOCK_COUNT: 2,
        keys.LLM.FEED_FORWARD_LENGTH: config.get("intermediate_size"),
        keys.Attention.HEAD_COUNT: config.get("num_attention_heads") or config["n_head"],
        keys.Attention.HEAD_COUNT_KV: config.get("num_key_value_heads"),
        keys.Attention.KEY_LENGTH: config.get("head_dim"),
        keys.Attention.LAYERNORM_RMS_EPS: config.get("rms_norm_eps"),
        keys.Attention.LAYERNORM_EPS: config.get("layer_norm_epsilon"),
        keys.Rope.FREQ_BASE: rope.get("rope_theta"),
        keys.Rope.SCALING_FACTOR: rope.get("factor"),
    }


def _tokenizer():
    keys, made = gguf.Keys.Tokenizer, tiny.tokenizer()
    pieces = [made.id_to_token(token) for token in range(made.get_vocab_size())]
    padding = [f"[PAD{token}]" for token in range(len(pieces), tiny.VOCAB_SIZE)]
    types = [gguf.TokenType.CONTROL if p in tiny.CONTROL_TOKENS else gguf.TokenType.NORMAL for p in pieces]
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
