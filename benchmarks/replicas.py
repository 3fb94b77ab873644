"""Runs two replicas of one thread each behind vllm-router, on loopback.

    python benchmarks/replicas.py MODEL [--chats 24] [--turns 5] [--clients 8] [--stops 3] [-- ROUTER_FLAGS]

It counts prefix-cache hits under the cache-aware policy and under round robin, and then the requests that are
lost when a replica gets SIGTERM under load. It fails unless the cache-aware policy has more hits, both
replicas get work, and no request is lost.
"""

import argparse
import asyncio
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from servers import free_port, serving

# As in deploy/router.Dockerfile.
ROUTER_FLAGS = [
    "--worker-startup-check-interval=1",
    "--health-check-interval-secs=1",
    "--health-check-timeout-secs=3",
    "--health-failure-threshold=1",
    "--balance-abs-threshold=4",
]
WORDS = ["river", "seven", "blue", "market", "winter", "engine", "letter", "garden", "copper", "island"]
SYSTEM = {"role": "system", "content": "You are a helpful assistant. Answer in one short sentence."}
Replica = tuple[subprocess.Popen[str], str]


@contextmanager
def routed_replicas(model: str, *flags: str) -> Iterator[tuple[str, list[Replica]]]:
    """Starts two replicas with empty caches and a router. Yields the router's URL and the replicas."""
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(serving(model, "--threads=1", "--kv-cache-tokens=16384")) for _ in range(2)
        ]
        port = free_port()
        command = [
            Path(sys.executable).with_name("vllm-router"),
            *("--host=127.0.0.1", f"--port={port}", "--log-level=error"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
            *("--worker-urls", *(url for _, url in replicas), *ROUTER_FLAGS, *flags),
        ]
        router = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(router.kill)
        url = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + 60
        while not is_ready(url):
            if router.poll() is not None or time.monotonic() > deadline:
                sys.exit("the router did not start")
            time.sleep(0.1)
        yield url, replicas


def is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/readiness", trust_env=False).is_success
    return False


def read_metric(url: str, name: str) -> int:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return int(sum(s.value for family in families for s in family.samples if s.name == f"octavo_{name}"))


def question(rng: random.Random) -> dict:
    return {"role": "user", "content": f"Write about {' '.join(rng.choices(WORDS, k=20))}."}


async def converse(url: str, chats: int, turns: int, clients: int) -> Counter:
    """Sends every turn of every chat, and counts the cached tokens.

    Each client takes a waiting chat at random. In a fixed order, round robin would send every chat's next
    turn always to the right replica, or always to the wrong one.
    """
    counts = Counter()
    order = random.Random(0)
    # Each chat's generator, its messages so far, and the number of tokens in its last prompt.
    waiting = [(random.Random(number), [SYSTEM], 0) for number in range(chats)]

    async def client(http: httpx.AsyncClient) -> None:
        while waiting:
            rng, messages, last_prompt_tokens = waiting.pop(order.randrange(len(waiting)))
            messages = [*messages, question(rng)]
            body = {"messages": messages, "max_tokens": 16, "temperature": 0}
            reply = (await http.post("/v1/chat/completions", json=body)).raise_for_status().json()
            prompt_tokens = reply["usage"]["prompt_tokens"]
            cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            counts.update(prompt=prompt_tokens, cached=cached_tokens)
            if last_prompt_tokens:
                # Only the replica of the last turn has all the full pages of that turn's prompt.
                counts.update(later=1, returned=int(cached_tokens >= last_prompt_tokens // 16 * 16))
            if len(messages) < 2 * turns:
                waiting.append((rng, [*messages, reply["choices"][0]["message"]], prompt_tokens))

    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    return counts


async def ask(http: httpx.AsyncClient, rng: random.Random) -> str:
    """Sends one random request, with no retry, and says how it ended."""
    message = question(rng)
    stream = rng.random() < 0.5
    route, body = rng.choice(
        [
            ("/v1/chat/completions", {"messages": [message]}),
            ("/v1/completions", {"prompt": message["content"]}),
            ("/v1/responses", {"input": [message]}),
        ]
    )
    try:
        reply = await http.post(route, json=body | {"max_tokens": rng.randint(4, 24), "stream": stream})
    except httpx.HTTPError as error:
        return f"LOST on {route}: {error!r}"
    is_complete = reply.text.endswith("data: [DONE]\n\n") or '"usage":{' in reply.text
    if reply.status_code != 200 or not is_complete or '"error":{' in reply.text:
        return f"LOST on {route}: {reply.status_code} {reply.text[-60:]!r}"
    return "streamed" if stream else "plain"


async def stop_one(url: str, replica: Replica, clients: int, seed: int) -> Counter:
    """Stops a replica under load, and counts the outcomes. The load goes on until well after it has gone."""
    process, address = replica
    outcomes = Counter()
    is_over = False

    async def client(http: httpx.AsyncClient, rng: random.Random) -> None:
        while not is_over:
            outcome = await ask(http, rng)
            outcomes[outcome] += 1

    async with (
        asyncio.timeout(180),
        httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http,
        asyncio.TaskGroup() as group,
    ):
        for number in range(clients):
            group.create_task(client(http, random.Random(f"{seed} {number}")))
        running = 0
        while outcomes.total() < 2 * clients or not running:
            await asyncio.sleep(0.1)
            running = await asyncio.to_thread(read_metric, address, "requests_running")
        process.send_signal(signal.SIGTERM)
        status = await asyncio.to_thread(process.wait, 60)
        enough = outcomes.total() + 2 * clients
        while outcomes.total() < enough:
            await asyncio.sleep(0.1)
        is_over = True
    print(f"SIGTERM with {running} running there, exit status {status}: {dict(outcomes)}", flush=True)
    return outcomes


def main(arguments: argparse.Namespace) -> bool:
    hit_rates = []
    outcomes = Counter()
    both_got_work = True
    for policy in ("cache_aware", "round_robin") if arguments.chats else ():
        with routed_replicas(arguments.model, f"--policy={policy}", *arguments.flags) as (url, replicas):
            counts = asyncio.run(converse(url, arguments.chats, arguments.turns, arguments.clients))
            shares = [read_metric(address, "prompt_tokens_total") for _, address in replicas]
        both_got_work &= all(shares)  # one replica that takes every chat has a perfect hit rate
        hit_rates.append(counts["cached"] / counts["prompt"])
        print(
            f"{policy}: {hit_rates[-1]:.1%} of {counts['prompt']} prompt tokens were cached, split {shares}; "
            f"{counts['returned']} of {counts['later']} later turns found the turn before",
            flush=True,
        )
    for seed in range(arguments.stops):
        with routed_replicas(arguments.model, "--policy=cache_aware", *arguments.flags) as (url, replicas):
            outcomes += asyncio.run(stop_one(url, replicas[seed % 2], arguments.clients, seed))
    lost = outcomes.total() - outcomes["streamed"] - outcomes["plain"]
    print(f"{lost} of {outcomes.total()} requests lost in {arguments.stops} stops")
    return both_got_work and not lost and (not hit_rates or hit_rates[0] > hit_rates[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="more flags for the router")
    parser.add_argument("--chats", type=int, default=24)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--stops", type=int, default=3)
    sys.exit(0 if main(parser.parse_intermixed_args()) else "FAILED")
