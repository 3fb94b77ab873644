"""Checks each family from a GGUF that llama.cpp's own converter made, and not a writer of ours.

It needs torch, transformers and llama.cpp's source: python -m tests.golden.converted LLAMA_CPP [CASE...]
"""

import logging
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

SOURCE = Path(sys.argv[1])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]

from conversion.base import TextModel  # noqa: E402

from octavo.model.loader import load_model  # noqa: E402
from tests.support import tiny  # noqa: E402
from tests.support.backends import all_logits  # noqa: E402
from tests.support.real import PASSAGE  # noqa: E402

# The converter drops what makes these cases differ, so llama.cpp could not run them either.
LOSSY = (
    "gpt2-odd-sizes",
    "gemma2-scalar",
    "qwen3-moe-mixed",
    "qwen2-sliding",
    "mistral-sliding",
    "bert-classifier",
)


def error(case, folder):
    tiny.write_model(folder, case)
    if case.startswith(("gemma", "phi3")):
        tiny.write_sentencepiece(folder, PASSAGE)
    tiny.edit_json(folder / "config.json", n_ctx=256)  # GPT-2's, which transformers no longer writes
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    sys.argv = ["convert", str(folder), "--outfile", str(folder / "out.gguf"), "--outtype", "f32"]
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
    plan = load_model(str(folder / "out.gguf"), tokenizer=str(folder / "tokenizer.json")).plan
    expected = np.load(tiny.GOLDEN / "families.npz")[case]
    actual = (all_logits(plan, tiny.tokens(50), backend)[:, ::10] for backend in ("numpy", "cpu"))
    return max(np.abs(each - expected).max() for each in actual) / expected.std()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows only published tokenizers
    errors = {}
    for name in sys.argv[2:] or tiny.families():
        if name not in LOSSY:
            with tempfile.TemporaryDirectory() as temporary:
                errors[name] = error(name, Path(temporary))
            print(f"{name}: largest error {errors[name]:.4f} of the spread", flush=True)
    sys.exit(bool(max(errors.values()) >= 0.005))
