"""Times the first token for a new image against llama-server, and another stream's pauses meanwhile.

    python benchmarks/vision.py LLAMA_SERVER MODEL.gguf MMPROJ.gguf [--size 1024 768]

Both servers get the same files, threads and pictures, and take turns as in compare.py. After a warm-up, each
round has a new picture, which must come to as many tokens in both. Octavo is then asked a second question
about the last one, and reads more new pictures while it streams a reply.
"""

import argparse
import base64
import io
import json
import random
import shlex
import signal
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from statistics import median
from typing import Any

from compare import suspended_server
from PIL import Image, ImageDraw

MARKER_TOKENS = 8  # by which two prompts may differ in the text around an image


def picture(size: tuple[int, int], seed: int) -> str:
    """Draws boxes all over, so that no two pictures share a tile, and returns a data URL."""
    choose = random.Random(seed)
    image = Image.new("RGB", size, "white")
    for _ in range(300):
        x, y = (choose.randrange(side) for side in size)
        ImageDraw.Draw(image).rectangle(
            (x, y, x + size[0] // 10, y + size[1] // 10), tuple(choose.randbytes(3))
        )
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return urllib.request.urlopen(request, timeout=1800)


def ask(server: str, image: str, question: str = "Describe the picture.") -> tuple[float, dict[str, Any]]:
    """Asks for one token. Returns the seconds that it took, and the usage."""
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    started = time.perf_counter()
    with post(f"{server}/v1/chat/completions", body) as response:
        usage = json.load(response)["usage"]
    return time.perf_counter() - started, usage


def worst_gap(server: str, image: str) -> tuple[float, float]:
    """Streams a reply while an image is read. Returns its longest pause, and the image's first token."""
    arrivals: list[float] = []
    is_streaming = threading.Event()
    is_read = threading.Event()

    def stream() -> None:
        # With log-probabilities, even a token that has no text is an event.
        body = {"prompt": "Once", "max_tokens": 3000, "ignore_eos": True, "logprobs": 1, "stream": True}
        while not is_read.is_set():
            with post(f"{server}/v1/completions", body) as response:
                for _ in (line for line in response if line.startswith(b"data: {")):
                    arrivals.append(time.perf_counter())
                    is_streaming.set()
                    if is_read.is_set():
                        break

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        try:
            if not is_streaming.wait(60):
                sys.exit("the other stream did not start")
            seconds, _ = ask(server, image)
        finally:
            is_read.set()
        streaming.result()  # a stream that failed would seem to have had no pause
    return max(later - earlier for earlier, later in pairwise(arrivals)), seconds


def main(
    peer: str,
    model: str,
    mmproj: str,
    size: list[int],
    threads: int,
    rounds: int,
    flags: str,
    peer_flags: str,
) -> None:
    files = ["--mmproj", mmproj, "--threads", str(threads)]
    commands = [
        [sys.executable, "-m", "octavo", "serve", model, *files, *shlex.split(flags)],
        [peer, "-m", model, *files, "-np", "1", "-c", "8192", *shlex.split(peer_flags)],
    ]
    pictures = (picture(tuple(size), seed) for seed in range(2 * rounds))
    seconds: list[list[float]] = [[], []]
    usages: list[dict[str, Any]] = [{}, {}]
    with ExitStack() as stack:
        processes = [stack.enter_context(suspended_server(command))[0] for command in commands]
        urls = [f"http://127.0.0.1:{process.args[-1]}" for process in processes]

        def turn(side: int, image: str) -> tuple[float, dict[str, Any]]:
            processes[side].send_signal(signal.SIGCONT)
            answer = ask(urls[side], image)
            processes[side].send_signal(signal.SIGSTOP)
            return answer

        strip = picture((size[0], size[0] // 8), seed=2 * rounds)  # which has few tiles
        for side in (0, 1):  # a tower's first run also pages in its weights and its buffers
            turn(side, strip)
        for number in range(rounds):
            image = next(pictures)
            for side in (1, 0) if number % 2 else (0, 1):  # each goes first in turn
                taken, usages[side] = turn(side, image)
                seconds[side].append(taken)
            ours, theirs = (usage["prompt_tokens"] for usage in usages)
            if abs(ours - theirs) > MARKER_TOKENS:
                sys.exit(f"prompts of {ours} and {theirs} tokens do not compare; set both servers' limits")
        ratios = [theirs / ours for ours, theirs in zip(*seconds, strict=True)]
        for name, times, usage in zip(("Octavo", "peer"), seconds, usages, strict=True):
            print(f"{name:6}  first token {median(times):6.2f} s, for {usage['prompt_tokens']} prompt tokens")
        print(f"Octavo is {median(ratios):.2f}× as fast. Each round: {' '.join(f'{r:.2f}' for r in ratios)}")

        processes[0].send_signal(signal.SIGCONT)
        taken, usage = ask(urls[0], image, "Which colour is the most common?")
        cached = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
        print(f"A second question: first token {taken:.2f} s, with {cached:.0%} of its prompt cached")
        gaps, firsts = zip(*(worst_gap(urls[0], image) for image in pictures), strict=True)
        print(f"Beside a stream: its worst gap {max(gaps):.2f} s, and first token {median(firsts):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer")
    parser.add_argument("model")
    parser.add_argument("mmproj")
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 768], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", default="", help="for Octavo")
    parser.add_argument("--peer-flags", default="-fa on")
    main(**vars(parser.parse_args()))
