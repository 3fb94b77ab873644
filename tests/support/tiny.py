"""Small random models, written as transformers saves them. A weight follows from its name and shape."""

import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.golden.case import VOCAB_SIZE as VOCAB_SIZE
from tests.golden.cases import CASES, GROUPS
from tests.support.json_files import edit_json as edit_json
from tests.support.json_files import write_json as write_json

GOLDEN = Path(__file__).parent.parent / "golden"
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


def weight(name, shape, case=None):
    """Exact in float16 and bfloat16, so a model is the same model in each float type."""
    values = np.asarray(seeded(name).standard_normal(shape))
    if len(shape) > 1:
        values /= np.sqrt(shape[-1])
    else:
        is_near_zero = name.endswith("bias") or (case and CASES[case].zero_centered_norms)
        values = 0.3 * values + (0 if is_near_zero else 1)
    values = np.round(values * 128).clip(-255, 255) / 128
    return np.asarray(CASES[case].tweak(name, values) if case else values, np.float32)


def tokenizer():
    pieces = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    made = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, MERGES))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(CONTROL_TOKENS)
    return made


def write_weights(folder, shapes, case, dtype=np.float32, shards=1, weight=weight):
    tensors = {name: weight(name, shape, case).astype(dtype) for name, shape in shapes.items()}
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    return write_json(folder / "model.safetensors.index.json", {"weight_map": files})


def data_folder(case):
    """The folder with the records of a case's group."""
    return GOLDEN / "data" / next(group for group, cases in GROUPS.items() if case in cases)


def records(file):
    """The entries of every group's file of this name."""
    paths = sorted(GOLDEN.glob(f"data/*/{file}"))
    return {name: entry for path in paths for name, entry in json.loads(path.read_text()).items()}


@cache
def families():
    """Each case's config.json and tensor shapes, as transformers saved them. Do not change them."""
    return records("models.json")


def expected(name):
    """What transformers computed for CASE, or for CASE.NAME."""
    with np.load(data_folder(name.partition(".")[0]) / "outputs.npz") as outputs:
        return outputs[name]


def write_model(folder, case="llama", saved=None, **storage):
    """`saved` stands in for the case's record."""
    folder.mkdir(parents=True, exist_ok=True)
    saved = saved or families()[case]
    write_json(folder / "config.json", saved["config"])
    write_weights(folder, saved["shapes"], case, **storage)
    tokenizer().save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    write_json(folder / "tokenizer_config.json", roles | {"chat_template": CHATML})
    CASES[case].prepare(folder)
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
