"""Writes a small random Llama in the formats from before GGUF, and in Jlama's."""

import json
import struct

import gguf
import numpy as np

from tests.support import tiny

WIDTH = 64
LAYERS = 2
HEADS = 2
KV_HEADS = 1
CONTEXT = 128
PIECES = [b" ", b"a", b"b", b" a", b"ab", b" ab", *(b"#%d" % n for n in range(tiny.VOCAB_SIZE - 265))]
MODULES = {  # llama2.c's order of the matrices, with each one's name at Hugging Face
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
NORMS = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
OTHERS = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}


def interleaved(values, head_size):
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def weights(hidden=96):
    """By Meta's names, in Hugging Face's order of rows."""
    shapes = {
        "wk": (32, WIDTH),
        "wv": (32, WIDTH),
        "w1": (hidden, WIDTH),
        "w2": (WIDTH, hidden),
        "w3": (hidden, WIDTH),
    }
    shapes |= dict.fromkeys(("tok_embeddings", "output"), (tiny.VOCAB_SIZE, WIDTH))
    names = [*OTHERS, *(f"layers.{n}.{module}" for n in range(LAYERS) for module in (*MODULES, *NORMS))]
    return {
        name: tiny.weight(
            name, (WIDTH,) if "norm" in name else shapes.get(name.split(".")[-1], (WIDTH, WIDTH))
        )
        for name in names
    }


def _hugging_face_name(name):
    if name in OTHERS:
        return f"{OTHERS[name]}.weight"
    _, layer, module = name.split(".", 2)
    return f"model.layers.{layer}.{(MODULES | NORMS)[module]}.weight"


def _rotated(tensors):
    return {
        name: interleaved(v, WIDTH // HEADS) if name[-2:] in ("wq", "wk") else v
        for name, v in tensors.items()
    }


def write_folder(folder, tensors, eps, encode=lambda values: {"": ("F32", values.shape, values)}):
    """`encode` gives, for each suffix of a tensor's name, a type, a shape and the data."""
    sizes = {
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "rms_norm_eps": eps,
    }
    hidden = len(tensors["layers.0.feed_forward.w1"])
    tiny.edit_json(
        tiny.write_model(folder) / "config.json", **sizes, intermediate_size=hidden, rope_parameters=None
    )
    header = {}
    data = b""
    for name, values in tensors.items():
        for suffix, (dtype, shape, raw) in encode(values).items():
            offsets = [len(data), len(data) + raw.nbytes]
            header[_hugging_face_name(name) + suffix] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": offsets,
            }
            data += raw.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder


def rounded(tensors, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return {
        name: gguf.dequantize(gguf.quantize(v, kind), kind) if v.ndim > 1 else v
        for name, v in tensors.items()
    }


def write_jlama(folder, tensors, kind):
    def encode(values):
        if values.ndim == 1:
            return {"": ("F32", (1, len(values)), values)}
        blocks = gguf.quantize(values, gguf.GGMLQuantizationType[kind]).reshape(values.size // 32, -1)
        scales = blocks[:, :2].copy().view("<f2").astype("<f4").reshape(len(values), -1)
        return {
            "": ({"Q4_0": "Q4", "Q8_0": "I8"}[kind], values.shape, blocks[:, 2:]),
            ".qb": ("F32", scales.shape, scales),
        }

    return write_folder(folder, tensors, 1e-5, encode)


def _records(with_scores, fixed):
    pieces = enumerate([*fixed, *PIECES])
    return [
        (struct.pack("<f", -token) if with_scores else b"", struct.pack("<I", len(piece)) + piece)
        for token, piece in pieces
    ]


def write_ggml(path, tensors, magic=b"tjgg", version=3, kind="F32"):
    data = magic + struct.pack("<I", version) if version else magic
    data += struct.pack("<7I", tiny.VOCAB_SIZE, WIDTH, 256, HEADS, LAYERS, WIDTH // HEADS, 0)
    fixed = [" ⁇ ".encode(), b"", b"", *(bytes([byte]) for byte in range(256))]
    data += b"".join(piece + score for score, piece in _records(version > 0, fixed))
    for name, values in _rotated(tensors).items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        data += struct.pack(f"<3I{values.ndim}I", values.ndim, len(name) + 7, stored, *values.shape[::-1])
        data += f"{name}.weight".encode()
        if magic == b"tjgg":
            data += bytes(-len(data) % 32)
        raw = gguf.quantize(values, stored)
        if stored.name.startswith("Q") and version < 3:
            raw = _old_blocks(raw.reshape(values.size // 32, -1), stored.name, version)
        data += raw.tobytes()
    path.write_bytes(data)
    return path


def _old_blocks(blocks, kind, version):
    scales, integers = np.hsplit(blocks, [4 if kind == "Q4_1" else 2])
    if version < 2 and kind != "Q8_0":
        ordered = np.hstack([integers & 15, integers >> 4])
        integers = ordered[:, ::2] | ordered[:, 1::2] << 4
    return np.hstack([scales.copy().view("<f2").astype("<f4").view(np.uint8), integers])


def write_llama2c(path, tensors, version, group=32):
    """Every weight is a whole number of steps of 1/128, so version 2 loses nothing where they fit in int8."""
    tensors = _rotated(tensors)
    tied = "output" not in tensors

    def layers(*modules):
        return [tensors[f"layers.{n}.{module}"] for module in modules for n in range(LAYERS)]

    matrices = list(MODULES)
    head = [] if tied else [tensors["output"]]
    sizes = [
        WIDTH,
        len(tensors["layers.0.feed_forward.w1"]),
        LAYERS,
        HEADS,
        KV_HEADS,
        tiny.VOCAB_SIZE,
        CONTEXT,
    ]
    if version == 0:
        sizes[5] *= 1 if tied else -1
        data = struct.pack("<7i", *sizes)
        angles = np.zeros(CONTEXT * WIDTH // HEADS, np.float32)
        order = [
            tensors["tok_embeddings"],
            *layers("attention_norm", *matrices[:4], "ffn_norm", *matrices[4:]),
        ]
        order += [tensors["norm"], angles, *head]
    else:
        data = (b"24ka" + struct.pack("<8i?i", version, *sizes, tied, group if version == 2 else 0)).ljust(
            256, b"\0"
        )
        order = [*layers(*NORMS), tensors["norm"], tensors["tok_embeddings"], *layers(*matrices), *head]
    for values in order:
        if version == 2 and values.ndim > 1:
            scales = np.resize(np.float32([1, -1, -1]) / 128, values.size // group)
            data += (values.reshape(-1, group) / scales[:, None]).astype(np.int8).tobytes() + scales.tobytes()
        else:
            data += values.tobytes()
    path.write_bytes(data)
    write_tokenizer_bin(path.with_name("tokenizer.bin"))
    return path


def write_tokenizer_bin(path, variant="current"):
    spelt = [(f"<0x{byte:02X}>" if variant == "current" else chr(byte)).encode() for byte in range(256)]
    records = _records(variant != "earliest", [b"<unk>", b"\n<s>\n", b"\n</s>\n", *spelt])
    header = b"" if variant == "earliest" else struct.pack("<I", 6)
    path.write_bytes(header + b"".join(map(b"".join, records)))
    return path
