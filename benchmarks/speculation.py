"""Compares decode speed with and without drafts, on a copy-and-edit task and on chat replies.

python benchmarks/speculation.py MODEL [DRAFT_MODEL]
"""

import sys
import time
from contextlib import closing
from statistics import median

from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.core import Engine
from octavo.server.engine.request import Request, merge
from octavo.server.runtime.startup import start_runtime
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import Chat

ROUNDS = 3
CODE = '''def count_leaves(sheets, folds):
    """Return the leaves in a book, and the pages that they carry."""
    if sheets < 0 or folds < 0:
        raise ValueError("sheets and folds must not be negative")
    leaves = sheets * 2 ** folds
    pages = 2 * leaves
    print(f"{sheets} sheets make {leaves} leaves and {pages} pages")
    return {"leaves": leaves, "pages": pages}'''
TASKS = {
    "copy and edit": (f"Rename the function to measure_book. Reply with the whole code only.\n\n{CODE}", 0.0),
    "story, sampled": ("Tell a long story about a bookbinder.", 0.7),
    "explanation": ("Explain how a printing press works.", 0.0),
    "advice, sampled": ("How should I look after old books? Give me a list of tips.", 0.7),
    "new code": ("Write a Python function that merges two sorted lists, with a docstring and tests.", 0.0),
}


def decode(engine: Engine, request: Request, *, speculates: bool) -> tuple[float, str]:
    """Runs a request, and returns its tokens a second, timed from the first token on, and its text."""
    engine.speculates = speculates
    engine.add(request)
    deltas = []
    started = None
    while engine.busy:
        deltas += [delta for _, delta in engine.step()]
        if deltas and started is None:
            started = time.perf_counter()
    (choice,) = merge(deltas)
    return (choice.usage.completion_tokens - 1) / (time.perf_counter() - started), choice.text


def main(model: str, draft_model: str | None = None) -> None:
    with closing(start_runtime(model, EngineSettings(draft_model=draft_model))) as runtime:
        engine = runtime.engine
        for name, (prompt, temperature) in TASKS.items():
            rates = []
            for seed in range(ROUNDS):
                params = SamplingParams(temperature=temperature, seed=seed, max_tokens=100)
                request = runtime.request_builder.chat(Chat([{"role": "user", "content": prompt}]), params)
                drafted_rate, drafted_text = decode(engine, request, speculates=True)
                plain_rate, plain_text = decode(engine, request, speculates=False)
                assert drafted_text == plain_text
                rates.append((drafted_rate, plain_rate))
            on, off = map(median, zip(*rates, strict=True))
            speedup = median(drafted / plain for drafted, plain in rates)
            print(f"{name}: {on:.1f} against {off:.1f} tok/s, {speedup:.2f}× as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
