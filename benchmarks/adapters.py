"""Compares a merged LoRA adapter's log-probabilities with those of PEFT, which runs it unmerged.

    python benchmarks/adapters.py [--model NAME] [--llama-cpp SOURCE] [--gguf BASE.gguf]...

It needs torch, transformers and peft. The adapter is random, on every linear layer, and large enough to
change the model's answers. With llama.cpp's source, it is also converted to GGUF.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo.model.loader import load_model, start_backend
from octavo.model.plan.batch import Capacity, Chunk, pages_for

TEXT = (
    "A printer folds each sheet three times to make eight leaves, and a book made this way is small enough "
    "to carry. The binder sews the folded sheets together, trims their edges, and glues the spine."
)


def peft_logprobs(model: str, tokens: list[int], folder: Path) -> np.ndarray:
    """Saves a random adapter in the folder, and returns its log-probabilities as [tokens, vocabulary]."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = get_peft_model(base, config).eval()
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.05)
    adapted.save_pretrained(folder)
    return adapted(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def octavo_logprobs(model: str, lora: list[str], tokens: list[int], quantization: str) -> np.ndarray:
    plan = load_model(model, quantization, kv_type="f32", lora=lora).plan
    count = len(tokens)
    capacity = Capacity(tokens=count, outputs=count, sequences=1, context=count, pages=pages_for(count))
    backend = start_backend("cpu", plan, capacity, threads=1)
    logits = backend.forward([Chunk(tokens, 0, range(capacity.pages), count)]).copy()
    backend.close()
    return torch.tensor(logits).log_softmax(-1).numpy()


def main(model: str, llama_cpp: Path | None, ggufs: list[str]) -> None:
    tokens = AutoTokenizer.from_pretrained(model).encode(TEXT)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "adapter"
        expected = peft_logprobs(model, tokens, folder)
        runs = {"no adapter": (model, [], "none"), "PEFT's folder as MODEL": (str(folder), [], "none")}
        runs["the same, as Q8_0"] = (str(folder), [], "q8_0")
        if llama_cpp:
            converted = f"{temporary}/adapter.gguf"
            base = load_model(model).checkpoint.source
            command = [sys.executable, llama_cpp / "convert_lora_to_gguf.py", folder, "--base", base]
            subprocess.run([*command, "--outfile", converted], check=True, capture_output=True)
            runs["the converted adapter"] = (model, [converted], "none")
            runs |= {f"the same, on {Path(path).name}": (path, [converted], "none") for path in ggufs}
        runs |= {f"PEFT's folder, on {Path(path).name}": (path, [str(folder)], "none") for path in ggufs}
        print(f"Differences from PEFT's log-probabilities, over {len(tokens)} positions and every token:")
        for label, (name, lora, quantization) in runs.items():
            differences = expected - octavo_logprobs(name, lora, tokens, quantization)
            divergence = (np.exp(expected) * differences).sum(-1).mean()
            print(f"{label}: largest {np.abs(differences).max():.5f}, KL divergence {divergence:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, help="llama.cpp's source")
    parser.add_argument("--gguf", action="append", default=[], help="the same model as a GGUF file")
    arguments = parser.parse_args()
    with torch.no_grad():
        main(arguments.model, arguments.llama_cpp, arguments.gguf)
