"""Measures the KL divergence of Octavo's predictions from those of transformers in float32.

    python benchmarks/quality.py REFERENCE MODEL[@QUANTIZATION]...

It needs torch and transformers. The text is Python's own language reference, in windows of --window tokens.
As in llama-perplexity, only the second half of each window is scored.
"""

import argparse
from contextlib import closing
from itertools import product
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from octavo.model.loader import load_model, start_backend
from octavo.model.plan.batch import Capacity, Chunk, pages_for

TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "types"))


def octavo_logprobs(spec: str, windows: list[list[int]], kv_type: str) -> tuple[torch.Tensor, list[int]]:
    """Returns the log-probabilities at the scored positions, and Octavo's own token ids for the text."""
    name, _, quantization = spec.partition("@")
    model = load_model(name, quantization or "auto", kv_type=kv_type)
    size = len(windows[0])
    pages = range(pages_for(size))
    capacity = Capacity(tokens=size, outputs=size // 2, sequences=1, context=size, pages=len(pages))
    with closing(start_backend("cpu", model.plan, capacity, threads=2)) as backend:
        logits = [torch.tensor(backend.forward([Chunk(ids, 0, pages, size // 2)])[:-1]) for ids in windows]
    return torch.cat(logits).log_softmax(-1), model.tokenizer.encode(TEXT)


def main(reference: str, specs: list[str], count: int, size: int, kv_types: list[str]) -> None:
    ids = PreTrainedTokenizerFast.from_pretrained(reference).encode(TEXT)
    windows = [ids[size * n : size * (n + 1)] for n in range(count)]
    model = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    logits = [
        model(torch.tensor([window]), logits_to_keep=size // 2, use_cache=False).logits[0, :-1]
        for window in windows
    ]
    expected = torch.cat(logits).log_softmax(-1)
    del model, logits
    for spec, kv_type in product(specs, kv_types):
        actual, our_ids = octavo_logprobs(spec, windows, kv_type)
        divergences = (expected.exp() * (expected - actual)).sum(-1)
        agreement = (expected.argmax(-1) == actual.argmax(-1)).float().mean()
        figures = f"mean KL {divergences.mean():.4g}, same top token {agreement:.1%}"
        if kv_type == kv_types[0]:
            baseline = divergences
        else:
            added = divergences - baseline
            figures += f", adds {added.mean():.4f} ± {added.std() / len(added) ** 0.5:.4f} (standard error)"
        print(f"{spec}, {kv_type} cache: {figures}, same ids {our_ids == ids}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reference")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--kv-cache-dtype", choices=["f32", "f16", "q8", "int8"], nargs="+", default=["f16"])
    arguments = parser.parse_args()
    with torch.no_grad():
        main(
            arguments.reference,
            arguments.models,
            arguments.windows,
            arguments.window,
            arguments.kv_cache_dtype,
        )
