"""Records in words.json how llama.cpp splits some texts, with each of its pre-tokenizers.

    python -m tests.model.tokenizer.record_words LLAMA_CPP_SOURCE LLAMA_TOKENIZE

llama.cpp shows only tokens. So it is given a vocabulary in which any part of a text merges into one token,
and each token is then a word.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
from tokenizers.pre_tokenizers import ByteLevel

WORDS = Path(__file__).with_name("words.json")
TEXTS = [
    "He'LL say it's camelCase HTTPServer",
    "a  1234567 x²1000 3.14 ٣٤٥٦",
    "+=`x` /a//\n/b\t(c) _d!!\r\n \n\ne",
    "नमस्ते। می\u200cخواهم e\u0301 мир",
    "a東京タワー한국ㄅ“สวัส”。\u3000b🦙",
    f"\nTürk'de [\u200cx,{' ' * 11}IMGIMGABZ  ",
]
OVER_CHARACTERS = {"gemma4", "granite-embed-multi-311m", "mmbert", "sarvam-moe", "domyn-small", "soprano"}
SEPARATOR = "<|next|>"


def spellings(name):
    """The texts in each form that a pre-tokenizer may give them before it splits."""
    for text in TEXTS:
        if name in OVER_CHARACTERS:
            marked = text.replace(" ", "▁")
            yield from (marked, "▁" + marked.replace("\n", "\n▁"), text.lower())
        else:
            for each in (text, text.replace("[\u200c", "[")):
                yield ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(each)[0][0]


def write_vocabulary(path, name):
    parts = {text[a:b] for text in spellings(name) for b in range(len(text) + 1) for a in range(b)}
    pieces = sorted(parts)
    merges = [f"{p[:cut]} {p[cut:]}" for p in pieces if " " not in p for cut in range(1, len(p))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([SEPARATOR, *pieces])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * len(pieces))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_unk_token_id(0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return [SEPARATOR, *pieces]


def split(program, name):
    """Whether a BOS comes first, and each text's words with ‖ between them."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocabulary.gguf")
        pieces = write_vocabulary(path, name)
        command = [program, "-m", path, "--ids", "--no-escape", "--log-disable", "-p", SEPARATOR.join(TEXTS)]
        ids = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    adds_bos = ids[0] == 0
    words = "‖".join(pieces[token] for token in (ids[1:] if adds_bos else ids))
    return adds_bos, tuple(words.split(f"‖{SEPARATOR}‖"))


def main(source, program):
    code = Path(source, "src/llama-vocab.cpp").read_text()
    groups = {}
    for name in sorted(set(re.findall(r'tokenizer_pre == "(.*?)"', code)) - {"whitespace"}):
        groups.setdefault(split(program, name), []).append(name)
    records = [
        json.dumps({"names": names, "adds_bos": adds_bos, "words": words}, ensure_ascii=False)
        for (adds_bos, words), names in groups.items()
    ]
    WORDS.write_text("[\n" + ",\n".join(records) + "\n]\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
