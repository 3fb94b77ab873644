"""Measures the KL divergence of Octavo's predictions from those of transformers in float32.

    python benchmarks/quality.py REFERENCE MODEL[@QUANTIZATION]...

It needs torch and transformers. The text is Python's own language reference, in windows of 512 tokens. As in
llama-perplexity, only the second half of each window is scored.
"""

import argparse
from contextlib import closing
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from octavo.model.loader import load_model, start_backend
from octavo.model.plan.batch import Capacity, Chunk, pages_for

WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "types"))


def octavo_logprobs(spec: str, windows: list[list[int]], kv_type: str) -> tuple[torch.Tensor, list[int]]:
    """Returns the log-probabilities at the scored positions, and Octavo's own token ids for the text."""
    name, _, quantization = spec.partition("@")
    model = load_model(name, quantization or "auto", kv_type=kv_type)
    pages = range(pages_for(WINDOW))
    capacity = Capacity(tokens=WINDOW, outputs=WINDOW, sequences=1, context=WINDOW, pages=len(pages))
    with closing(start_backend("cpu", model.plan, capacity, threads=2)) as backend:
        logits = [torch.tensor(backend.forward([Chunk(ids, 0, pages, WINDOW)])[SCORED]) for ids in windows]
    return torch.cat(logits).log_softmax(-1), model.tokenizer.encode(TEXT)


def main(reference: str, specs: list[str], count: int, kv_type: str) -> None:
    ids = PreTrainedTokenizerFast.from_pretrained(reference).encode(TEXT)
    windows = [ids[WINDOW * n : WINDOW * (n + 1)] for n in range(count)]
    model = AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)
    logits = [model(torch.tensor([window])).logits[0, SCORED] for window in windows]
    expected = torch.cat(logits).log_softmax(-1)
    for spec in specs:
        actual, our_ids = octavo_logprobs(spec, windows, kv_type)
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
        agreement = (expected.argmax(-1) == actual.argmax(-1)).float().mean()
        print(f"{spec}: mean KL {divergence:.3g}, same top token {agreement:.1%}, same ids {our_ids == ids}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reference")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--kv-cache-dtype", choices=["f32", "f16", "q8"], default="f16")
    arguments = parser.parse_args()
    with torch.no_grad():
        main(arguments.reference, arguments.models, arguments.windows, arguments.kv_cache_dtype)
