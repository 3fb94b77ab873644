"""Compares Octavo's engine with ONNX Runtime on all-MiniLM-L6-v2, with no HTTP.

    python benchmarks/embeddings.py [--threads N] [--quantization none] [--instruction-set NAME]

It needs onnxruntime. The texts of a batch have the same length, so ONNX Runtime pads nothing.
ONNX Runtime computes in float32. Octavo's matmuls are in 16-bit integers where its default settings choose
those, and in float32 with `--quantization none`, so each line also gives the vectors' worst cosine.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from octavo.server.runtime.startup import start_runtime
from octavo.server.settings import EngineSettings

BATCHES = [(1, 16), (32, 32), (8, 256)]  # texts, and tokens in each
CLS, SEP = 101, 102  # the tokens around a text


def seconds_per_batch(work: Callable[[np.ndarray], np.ndarray], ids: np.ndarray) -> float:
    time.sleep(0.2)  # until the other side's threads stop spinning
    repeats = max(1, 256 // ids.size)
    started = time.perf_counter()
    for _ in range(repeats):
        work(ids)
    return (time.perf_counter() - started) / repeats


def least_cosine(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return min((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def main(threads: int, rounds: int, quantization: str, instruction_set: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options
    )
    settings = EngineSettings(threads=threads, quantization=quantization, instruction_set=instruction_set)
    with closing(start_runtime("sentence-transformers/all-MiniLM-L6-v2", settings)) as runtime:

        def run_octavo(ids: np.ndarray) -> np.ndarray:
            runtime.engine.add(runtime.request_builder.pooling("embed", ids.tolist(), "input"))
            vectors = {}
            while runtime.engine.busy:
                vectors |= {delta.index: delta.vector for _, delta in runtime.engine.step()}
            return np.array([vectors[text] for text in range(len(ids))])

        def run_onnx(ids: np.ndarray) -> np.ndarray:
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            return session.run(None, inputs)[0].mean(axis=1)

        for shape in BATCHES:
            ids = np.random.default_rng(0).integers(1000, 30000, shape)
            ids[:, [0, -1]] = CLS, SEP
            results = [
                (seconds_per_batch(run_octavo, ids), seconds_per_batch(run_onnx, ids))
                for _ in range(rounds + 1)
            ]
            del results[0]  # the warm-up
            rates = [ids.size / median(side) for side in zip(*results, strict=True)]
            print(
                f"{shape[0]} texts of {shape[1]} tokens: {rates[0]:.0f} and {rates[1]:.0f} tokens a second, "
                f"{median(b / a for a, b in results):.2f}× as fast, "
                f"cosine {least_cosine(run_octavo(ids), run_onnx(ids)):.8f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--instruction-set", default="auto")
    main(**vars(parser.parse_args()))
