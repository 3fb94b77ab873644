"""Compares Octavo's speed on a long prompt with OpenVINO GenAI's, on the same number of threads.

    optimum-cli export openvino -m REPOSITORY --weight-format int8 EXPORTED
    python benchmarks/compare_openvino.py EXPORTED MODEL.gguf [--tokens N]

It needs openvino-genai. Octavo is measured over HTTP, and OpenVINO in this process, from token ids. Each of
OpenVINO's two pipelines takes a turn in each round, and the faster one counts.
"""

import argparse
import time
from statistics import median

import numpy as np
import openvino
import openvino_genai
from servers import serving

from octavo.server.cli.load_generator import LoadGenerator, Workload

PIPELINES = ("PA", "SDPA")  # paged attention, and attention over one sequence's state


def peer_speed(pipeline: openvino_genai.LLMPipeline, tokens: int) -> float:
    """Times the first token after a random prompt, and gives the prompt's tokens a second."""
    ids = openvino.Tensor(np.random.default_rng().integers(100, 20_000, (1, tokens)))
    started = time.perf_counter()
    pipeline.generate(ids, max_new_tokens=1)
    return tokens / (time.perf_counter() - started)


def main(exported: str, model: str, tokens: int, threads: int, rounds: int) -> None:
    pipelines = {
        name: openvino_genai.LLMPipeline(
            exported, "CPU", ATTENTION_BACKEND=name, INFERENCE_NUM_THREADS=threads
        )
        for name in PIPELINES
    }
    ratios = []
    with serving(model, f"--threads={threads}") as (_, url):
        target = LoadGenerator(url)
        target.measure(Workload(1, 64, 1), 1)
        for pipeline in pipelines.values():
            peer_speed(pipeline, 64)
        for _ in range(rounds):
            ours = target.measure(Workload(1, tokens, 1), 1)["input_tokens_per_second"]
            theirs = {name: peer_speed(pipeline, tokens) for name, pipeline in pipelines.items()}
            ratios.append(ours / max(theirs.values()))
            speeds = ", ".join(f"OpenVINO {name} {speed:.0f}" for name, speed in theirs.items())
            print(f"Octavo {ours:.0f}, {speeds} tokens/s: {ratios[-1]:.2f}×", flush=True)
    print(f"The median is {median(ratios):.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("exported")
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=7680)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
