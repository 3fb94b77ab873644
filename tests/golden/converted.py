"""Checks each family from a GGUF that llama.cpp's own converter made, and records what the converter wrote.

The tests write the same files again from that record, which is converted.json.
It needs torch, transformers and llama.cpp's source: python -m tests.golden.converted LLAMA_CPP [CASE...]
"""

import json
import logging
import runpy
import sys
import tempfile
from pathlib import Path

SOURCE = Path(sys.argv[1])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]

import gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402

from tests.golden.make import write_lines  # noqa: E402
from tests.support import gguf_files, tiny  # noqa: E402
from tests.support.backends import FLOAT_ERROR, logit_error  # noqa: E402
from tests.support.real import PASSAGE  # noqa: E402

# The converter drops what makes these cases differ, so llama.cpp could not run them either.
LOSSY = (
    "gpt2-odd-sizes",
    "gemma2-scalar",
    "qwen3-moe-mixed",
    "qwen2-sliding",
    "mistral-sliding",
    "smollm3-sliding",
    "llama-yarn-magnitude",
    "llama-yarn-mscale",
    "bert-classifier",
)
FUSED = ("llama-biases", "qwen2", "qwen3", "granite")  # also converted with --fuse-qkv


def convert(case, folder, flags):
    tiny.write_model(folder, case)
    if case.startswith(("gemma", "phi3")):
        tiny.write_sentencepiece(folder, PASSAGE)
    if case.startswith("xlm-roberta"):
        unigram = tiny.write_sentencepiece(
            folder, PASSAGE, model_type="unigram", hard_vocab_limit=False, byte_fallback=False
        )
        unigram.rename(folder / "sentencepiece.bpe.model")
    tiny.edit_json(folder / "config.json", n_ctx=256)  # GPT-2's, which transformers no longer writes
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    sys.argv = ["convert", str(folder), "--outfile", str(folder / "out.gguf"), "--outtype", "f32", *flags]
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
    return folder / "out.gguf"


def record(path):
    """The settings, RoPE's tensors, which no weight implies, and a digest of the weights."""
    reader = gguf.GGUFReader(path)
    rope = {tensor.name: tensor.data.tolist() for tensor in reader.tensors if tensor.name.startswith("rope_")}
    return {"settings": gguf_files.settings_of(reader), "rope": rope, "digest": gguf_files.digest_of(reader)}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows only published tokenizers
    chosen = sys.argv[2:]
    records = json.loads((tiny.GOLDEN / "converted.json").read_text()) if chosen else {}
    failed = False
    whole = [case for case in tiny.families() if case not in LOSSY]
    for name in chosen or whole + [f"{case}+fused" for case in FUSED]:
        case, _, fused = name.partition("+")
        with tempfile.TemporaryDirectory() as temporary:
            path = convert(case, Path(temporary), ["--fuse-qkv"] if fused else [])
            records[name] = record(path)
            tokenizer = str(path.with_name("tokenizer.json"))
            error = max(logit_error(path, case, backend, tokenizer=tokenizer) for backend in ("numpy", "cpu"))
        print(f"{name}: largest error {error:.1e} of the spread", flush=True)
        failed |= not error < FLOAT_ERROR
    write_lines("converted.json", records)
    sys.exit(failed)
