"""Small random models, written as transformers saves them. A weight follows from its name and shape."""

import json
import zlib
from pathlib import Path

import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

GOLDEN = Path(__file__).parent.parent / "golden"
VOCAB_SIZE = 301  # odd, and larger than the tokenizer's
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("l", "l"), ("ll", "o")]


def seeded(name):
    """The legacy generator, because NumPy promises that its numbers never change."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def tokens(count, seed="tokens"):
    return seeded(seed).randint(3, VOCAB_SIZE, count).tolist()


def weight(name, shape, family=""):
    """Exact in float16 and bfloat16, so a model is the same model in each float type."""
    values = seeded(name).standard_normal(shape)
    if len(shape) == 1:
        # A norm's weight is near 1, which Gemma stores as near 0.
        values = 0.3 * values + (0 if name.endswith("bias") or family.startswith("gemma") else 1)
    else:
        values /= np.sqrt(shape[-1])
    return (np.round(values * 128).clip(-255, 255) / 128).astype(np.float32)


def tokenizer():
    pieces = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    made = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, MERGES))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(CONTROL_TOKENS)
    return made


def write_weights(folder, shapes, family, dtype=np.float32, shards=1):
    tensors = {name: weight(name, shape, family).astype(dtype) for name, shape in shapes.items()}
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    return write_json(folder / "model.safetensors.index.json", {"weight_map": files})


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def families():
    """Each case's config.json and tensor shapes, as transformers saved them."""
    return json.loads((GOLDEN / "families.json").read_text())


def write_model(folder, case="llama", **storage):
    folder.mkdir(parents=True, exist_ok=True)
    saved = families()[case]
    write_json(folder / "config.json", saved["config"])
    write_weights(folder, saved["shapes"], saved["config"]["model_type"], **storage)
    tokenizer().save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    write_json(folder / "tokenizer_config.json", roles | {"chat_template": CHATML})
    return folder


def write_sentencepiece(folder, text, **options):
    """A tokenizer.model of 300 pieces, trained as Llama's was."""
    like_llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]),
            model_writer=file,
            vocab_size=300,
            minloglevel=2,
            **like_llama | options,
        )
    return folder / "tokenizer.model"
