"""The random models, as transformers would save them, from which a release writes its GGUF files."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH = 32
KV_WIDTH = 16
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a")]
PIECES = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
COMMON = {
    "model_type": "llama",
    "vocab_size": len(PIECES),
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
DECODER = COMMON | {"num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": True}
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}

# Beside a plain model, those whose settings or weights are stored in GGUF in another form than in the source.
CONFIGS = {
    "llama": DECODER | {"max_position_embeddings": 8192},
    "yarn": DECODER | {"rope_parameters": STRETCHED | {"rope_type": "yarn"}},
    "yarn-attention-factor": DECODER
    | {"rope_parameters": STRETCHED | {"rope_type": "yarn", "attention_factor": 0.878}},
    "llama3-rope": DECODER
    | {"rope_parameters": STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
    "longrope": DECODER
    | {
        "model_type": "phi3",
        "rope_parameters": STRETCHED
        | {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1 + n / 2 for n in range(8)]},
    },
    "gemma3": DECODER
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,  # the sixth is the first that sees the whole context
        "query_pre_attn_scalar": 16,
        "sliding_window": 13,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "classifier": COMMON
    | {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "id2label": {"0": "low", "1": "middle", "2": "high"},
    },
}


def write_source(folder, name):
    config = CONFIGS[name]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shapes = bert_shapes(config) if config["model_type"] == "bert" else decoder_shapes(config)
    save_file({name: weight(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")

    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(PIECES)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.5}))
    return folder


def weight(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    scaled = 1 + 0.3 * values if len(shape) == 1 else values / np.sqrt(shape[-1])
    return scaled.astype(np.float32)


def decoder_shapes(config):
    layer = {
        "input_layernorm": [WIDTH],
        "post_attention_layernorm": [WIDTH],
        "self_attn.o_proj": [WIDTH, WIDTH],
        "mlp.down_proj": [WIDTH, WIDTH],
    }
    if config["model_type"] == "phi3":
        layer["self_attn.qkv_proj"] = [WIDTH + 2 * KV_WIDTH, WIDTH]
        layer["mlp.gate_up_proj"] = [2 * WIDTH, WIDTH]
    else:
        layer |= dict.fromkeys(["self_attn.q_proj", "mlp.gate_proj", "mlp.up_proj"], (WIDTH, WIDTH))
        layer |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (KV_WIDTH, WIDTH))
    if config["model_type"] == "gemma3_text":
        layer |= dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], (WIDTH,))
        layer |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (config["head_dim"],))
    shapes = {"model.embed_tokens.weight": [len(PIECES), WIDTH], "model.norm.weight": [WIDTH]}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    return shapes


def bert_shapes(config):
    with_bias = {
        "bert.embeddings.LayerNorm": [WIDTH],
        "bert.pooler.dense": [WIDTH, WIDTH],
        "classifier": [len(config["id2label"]), WIDTH],
    }
    for number in range(config["num_hidden_layers"]):
        layer = f"bert.encoder.layer.{number}"
        for name in ("attention.self.query", "attention.self.key", "attention.self.value"):
            with_bias[f"{layer}.{name}"] = [WIDTH, WIDTH]
        for name in ("attention.output", "intermediate", "output"):
            with_bias[f"{layer}.{name}.dense"] = [WIDTH, WIDTH]
        for name in ("attention.output", "output"):
            with_bias[f"{layer}.{name}.LayerNorm"] = [WIDTH]
    shapes = {
        "bert.embeddings.word_embeddings.weight": [len(PIECES), WIDTH],
        "bert.embeddings.position_embeddings.weight": [config["max_position_embeddings"], WIDTH],
        "bert.embeddings.token_type_embeddings.weight": [2, WIDTH],
    }
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
