"""Compares `octavo batch` with the same requests from concurrent HTTP clients, and kills and resumes a batch.

    python benchmarks/batch.py [--model NAME] [--lines 1000] [--clients 16] [--prefixes 20] [--threads N]

The lines are greedy chats in random order, each with one of a few system prompts. `--prefixes 0` gives each
its own. The batch's time includes its start, and the server's does not.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from servers import serving

WORDS = "time people year way day thing life child world school family country hand place week water room"
ROUTE = "/v1/chat/completions"


def make_bodies(lines: int, prefixes: int) -> list[dict]:
    generator = random.Random(0)

    def words(count: int) -> str:
        return " ".join(generator.choices(WORDS.split(), k=count))

    systems = [words(100) for _ in range(prefixes)]
    bodies = []
    for _ in range(lines):
        system = generator.choice(systems) if systems else words(100)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": words(20)}]
        tokens = generator.randint(8, 40)
        bodies.append({"messages": messages, "temperature": 0, "max_tokens": tokens, "ignore_eos": True})
    return bodies


def over_http(model: str, flags: list[str], bodies: list[dict], clients: int) -> tuple[float, list]:
    """Returns the seconds, and each reply's choices."""
    opener = build_opener(ProxyHandler({}))
    with serving(model, *flags) as (_, url), ThreadPoolExecutor(clients) as pool:

        def post(body: dict) -> list:
            with opener.open(url + ROUTE, json.dumps(body).encode()) as reply:
                return json.load(reply)["choices"]

        started = time.perf_counter()
        choices = list(pool.map(post, bodies))
        return time.perf_counter() - started, choices


def as_batch(command: list, out: Path) -> tuple[float, list]:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - started
    results = [json.loads(line) for line in out.read_bytes().splitlines()]
    assert [each["custom_id"] for each in results] == [str(number) for number in range(len(results))]
    return seconds, [each["response"]["body"]["choices"] for each in results]


def kill_after(command: list, out: Path, lines: int) -> int:
    """Kills a run once it has so many results, and tears the last one. Returns how many are left."""
    with subprocess.Popen(command) as process:
        while not out.exists() or out.read_bytes().count(b"\n") < lines:
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    torn = out.read_bytes()[:-50]
    out.write_bytes(torn)
    return torn.count(b"\n")


def main(model: str, lines: int, clients: int, prefixes: int, threads: int | None, kill: bool) -> None:
    flags = [f"--threads={threads}"] if threads else []
    bodies = make_bodies(lines, prefixes)
    http_seconds, expected = over_http(model, flags, bodies, clients)
    print(f"{clients} HTTP clients: {http_seconds:.1f} s", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        source = Path(temporary) / "in.jsonl"
        out = Path(temporary) / "out.jsonl"
        entries = ({"custom_id": str(n), "url": ROUTE, "body": body} for n, body in enumerate(bodies))
        source.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
        command = [sys.executable, "-m", "octavo", "batch", source, out, "--model", model, *flags]
        seconds, choices = as_batch(command, out)
        print(f"octavo batch: {seconds:.1f} s, which is {http_seconds / seconds:.2f}× as fast", flush=True)
        assert choices == expected, "the batch's replies differ from the server's"
        if kill:
            out.unlink()
            kept = [kill_after(command, out, lines * part // 4) for part in (1, 2)]
            assert as_batch(command, out)[1] == expected, "the resumed batch's replies differ"
            print(f"Killed at {kept[0]} and at {kept[1]} results, it resumed to the same {lines} replies.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prefixes", type=int, default=20)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kill", action="store_true", help="also kill a run twice, and resume it")
    main(**vars(parser.parse_args()))
