"""Runs many clients on loopback, with mixed features, random disconnects and 10% bad requests.

    python benchmarks/soak.py MODEL [--minutes 10] [--clients 200]

It fails on any unexpected status, a hang, a leaked page, or memory that grows once the KV pool is warm.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from statistics import median

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from servers import serving

HANG_SECONDS = 400
MAX_MEMORY_GROWTH = 1.05  # from the second fifth of the run to the last
WORDS = ["the", "a", "cat", "river", "why", "is", "seven", "blue", "über", "書", "🙂", "\n", "<|im_end|>"]
SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
BAD_BODIES = [
    b"{",
    b"\xff\xfe",
    b"[" * 1000,
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "n": 1000}',
    b'{"prompt": "a", "model": "other"}',
    b'{"prompt": "a", "temperature": "hot"}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
    b'{"prompt": "%s"}' % (b"word " * 100_000),
    b" " * (2 << 20),
]


def good_request(rng: random.Random) -> tuple[str, dict]:
    text = f"Topic {rng.randrange(8)}. " * 8 + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    common = {
        "max_tokens": rng.randint(1, 24),
        "stream": rng.random() < 0.5,
        "top_p": rng.choice([1, 0.9, 0.3]),
    }
    chat = common | {"messages": [{"role": "user", "content": text}]}
    plain = common | {"prompt": text}
    schema = SCHEMA | {"properties": {"answer": {"type": "integer", "minimum": rng.randrange(1000)}}}
    tools = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
    return rng.choice(
        [
            ("/v1/completions", plain),
            ("/v1/completions", plain | {"n": 2, "stop": ["."], "presence_penalty": 1, "seed": 1}),
            ("/v1/completions", plain | {"prompt": text[-20:], "echo": True, "logprobs": 2}),
            ("/v1/chat/completions", chat | {"logprobs": True, "cache_salt": str(rng.randrange(2))}),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_schema", "schema": schema}}),
            ("/v1/chat/completions", chat | {"tools": tools, "tool_choice": "required"}),
            ("/v1/responses", {"input": text, "max_output_tokens": 16, "stream": common["stream"]}),
            ("/v1/embeddings", {"input": [text, "a"]}),
            ("/tokenize", {"prompt": text}),
        ]
    )


async def ask(http: httpx.AsyncClient, rng: random.Random) -> str:
    """Sends one random request, and says how it ended. An outcome that is a fault starts with FAILED."""
    is_bad = rng.random() < 0.1
    leaves = rng.random() < 0.2
    route, body = good_request(rng)
    content = json.dumps(body).encode()
    if is_bad:
        route = "/v1/completions"
        content = rng.choice(BAD_BODIES)
    try:
        async with asyncio.timeout(rng.uniform(0, 60) * rng.random() if leaves else HANG_SECONDS):
            async with http.stream("POST", route, content=content) as reply:
                received = b""
                async for piece in reply.aiter_bytes():
                    received += piece
                    if body.get("stream") and not is_bad and rng.random() < 0.02:
                        return "left in mid-stream"
    except TimeoutError:
        return "left while waiting" if leaves else "FAILED: hang"
    except httpx.HTTPError as error:
        return f"FAILED: {error!r}"
    if is_bad:
        return f"{'refused' if 400 <= reply.status_code < 500 else 'FAILED'} {reply.status_code}"
    is_complete = not body.get("stream") or b"data: [DONE]\n\n" in received or b'"usage":{' in received
    is_answered = reply.status_code == 200 and is_complete and b'{"error":{' not in received
    return "answered" if is_answered else f"FAILED {reply.status_code}: {received[-200:]!r}"


async def soak(url: str, process: psutil.Process, seconds: float, clients: int) -> bool:
    """Runs the load, prints what happened, and says whether the server passed."""
    outcomes = Counter()
    memory = []  # resident megabytes, sampled through the run
    end = time.monotonic() + seconds
    tls = httpx.create_ssl_context()  # otherwise each client makes its own, which is slow

    def connect() -> httpx.AsyncClient:
        return httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=tls)

    async def client(number: int) -> None:
        rng = random.Random(number)
        async with connect() as http:
            while time.monotonic() < end:
                outcome = await ask(http, rng)
                outcomes[outcome] += 1

    async with connect() as http:
        async with asyncio.TaskGroup() as group:
            for number in range(clients):
                group.create_task(client(number))
            while time.monotonic() < end:
                await asyncio.sleep(seconds / 100)
                memory.append(process.memory_info().rss / 1e6)
                if (status := (await http.get("/health")).status_code) != 200:
                    outcomes[f"FAILED: /health said {status}"] += 1
        await asyncio.sleep(3)
        families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    figures = {sample.name.removeprefix("octavo_"): sample.value for sample in samples}
    errors = sum(
        s.value for s in samples if s.name == "octavo_requests_total" and s.labels["status"] >= "500"
    )
    left_over = {name: figures[name] for name in ("kv_pages_used", "requests_running", "requests_waiting")}
    fifths = [median(memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5]) for n in range(5)]
    print(*(f"{count:6} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    print(
        f"{figures['preemptions_total']:.0f} preemptions, {errors:.0f} server errors, at the end {left_over}"
    )
    print("resident MB in each fifth of the run:", *(f"{each:.0f}" for each in fifths))
    has_failed = (
        any(outcome.startswith("FAILED") for outcome in outcomes) or errors or any(left_over.values())
    )
    return not has_failed and fifths[-1] <= MAX_MEMORY_GROWTH * fifths[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "--kv-cache-tokens=2048",
            "--max-body-bytes=1000000",
            f"--kv-cache-dir={folder}",
            "--kv-cache-dir-mb=100",
        ]
        with serving(arguments.model, *flags) as (server, address):
            passed = asyncio.run(
                soak(address, psutil.Process(server.pid), 60 * arguments.minutes, arguments.clients)
            )
    sys.exit(0 if passed else "FAILED")
