"""Measures several models in one server, over HTTP on loopback.

    python benchmarks/several_models.py share [--texts 2000] [--per-request 2000] [--rounds 3]
    python benchmarks/several_models.py load
    python benchmarks/several_models.py soak [--minutes 10] [--clients 50]

`share` times a chat stream and an embedding job, each alone and then together.
`load` times the gaps in a chat stream while another model is loaded on demand, and unloaded.
`soak` has clients switch among four models under a memory cap that holds two. It fails on any status but 200,
a hang, a starved client, an answer that changes, or memory that does not return when the models are unloaded.
Any other flag, such as --threads, goes to the server.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter, defaultdict
from itertools import pairwise
from statistics import median, quantiles

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from servers import serving

from octavo.server.runtime.startup import prepare_runtime
from octavo.server.settings import EngineSettings

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = "distilbert/distilgpt2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = "the printer folds each sheet three times to make eight small leaves"

SOAK_MODELS = [CHAT, BASE, EMBEDDER, RERANKER]
KV_CACHE_TOKENS = 2048
IDLE_SECONDS = 5
STARVED_SECONDS = 60
MOST_KEPT_MEMORY = 0.25  # of what the loaded models added, once they have been unloaded


def client_of(url: str) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, limits=limits)


def text_of(rng: random.Random, shortest: int, longest: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=rng.randint(shortest, longest)))


async def chat(http: httpx.AsyncClient, tokens: int) -> list[float]:
    """Streams a reply of so many tokens, and returns the time at which each came."""
    body = {
        "model": CHAT,
        "messages": [{"role": "user", "content": "Tell me a long story."}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "seed": 1,
        "logprobs": True,  # which tell how many tokens a chunk has
        "stream": True,
    }
    times = []
    async with http.stream("POST", "/v1/chat/completions", json=body) as reply:
        reply.raise_for_status()
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                logprobs = json.loads(line.removeprefix("data: "))["choices"][0].get("logprobs")
                times += [time.perf_counter()] * len(logprobs["content"] if logprobs else ())
    return times


async def embed(http: httpx.AsyncClient, texts: list[str], per_request: int) -> float:
    """Embeds the texts, one request after another as OpenAI's client asks, and returns when that ended."""
    for start in range(0, len(texts), per_request):
        body = {"model": EMBEDDER, "input": texts[start : start + per_request], "encoding_format": "base64"}
        (await http.post("/v1/embeddings", json=body)).raise_for_status()
    return time.perf_counter()


def longest_gap(times: list[float]) -> float:
    return max(later - earlier for earlier, later in pairwise(times))


async def share(url: str, num_texts: int, per_request: int, tokens: int, rounds: int) -> None:
    rng = random.Random(0)
    texts = [text_of(rng, 20, 60) for _ in range(num_texts)]
    kept = []
    ratios = []
    async with client_of(url) as http:
        await asyncio.gather(chat(http, 32), embed(http, texts[:64], per_request))
        for _ in range(rounds):
            began = time.perf_counter()
            alone = await chat(http, tokens)
            chat_seconds = time.perf_counter() - began
            began = time.perf_counter()
            embed_seconds = await embed(http, texts, per_request) - began
            began = time.perf_counter()
            beside, embedded = await asyncio.gather(chat(http, tokens), embed(http, texts, per_request))
            together = time.perf_counter() - began
            # Only the tokens that came while the job was running count.
            shared = [each for each in beside if each < embedded]
            rate = len(shared) / (min(embedded, beside[-1]) - began)
            kept.append(rate / (len(alone) / chat_seconds))
            ratios.append(together / (chat_seconds + embed_seconds))
            print(
                f"alone: chat {chat_seconds:.2f} s ({len(alone) / chat_seconds:.0f} tokens/s), "
                f"embeddings {embed_seconds:.2f} s; together {together:.2f} s, with the chat at "
                f"{rate:.0f} tokens/s and a longest gap of {1000 * longest_gap(beside):.0f} ms"
            )
    print(
        f"the chat keeps {median(kept):.0%} of its speed, and the two together take "
        f"{median(ratios):.2f}× as long as one after the other"
    )


async def load(url: str, tokens: int) -> None:
    async def ask(model: str) -> float:
        await asyncio.sleep(0.3)
        began = time.perf_counter()
        (await http.post("/tokenize", json={"model": model, "prompt": "a"})).raise_for_status()
        return time.perf_counter() - began

    async with client_of(url) as http:
        await http.get("/v1/models")  # which ends when the server has read what the cache has
        await chat(http, 32)
        print(f"alone, the stream's longest gap is {1000 * longest_gap(await chat(http, tokens)):.0f} ms")
        for model in (EMBEDDER, BASE):
            times, seconds = await asyncio.gather(chat(http, tokens), ask(model))
            print(
                f"{model} loads in {seconds:.1f} s, and the longest gap is {1000 * longest_gap(times):.0f} ms"
            )


def soak_request(rng: random.Random, model: str) -> tuple[str, dict]:
    """Picks one of a few requests, so that each comes many times and its answers can be compared."""
    own = random.Random(rng.randrange(6))
    text = text_of(own, 4, 30)
    greedy = {"temperature": 0, "max_tokens": own.randint(4, 16)}
    if model == EMBEDDER:
        return "/v1/embeddings", {"input": [text, "a"]}
    if model == RERANKER:
        return "/v1/rerank", {"query": "What is folded?", "documents": [text, "A fruit."]}
    if model == BASE:
        return "/v1/completions", greedy | {"prompt": text, "logprobs": 1}
    schema = {"response_format": {"type": "json_object"}} if own.random() < 0.3 else {}
    messages = [{"role": "user", "content": text}]
    body = {"messages": messages, "logprobs": True, "stream": rng.random() < 0.5}
    return "/v1/chat/completions", greedy | schema | body


def answer_of(reply: httpx.Response, *, is_stream: bool) -> list:
    """Picks what must be the same each time: of a stream, its tokens, however they were cut into chunks."""
    if not is_stream:
        return [reply.json().get(field) for field in ("choices", "data", "results")]
    chunks = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    return [token for choice in choices if choice.get("logprobs") for token in choice["logprobs"]["content"]]


def cap_for_two() -> int:
    """Returns the megabytes that hold any two of the models, and are just too few for any three."""
    settings = EngineSettings(kv_cache_tokens=KV_CACHE_TOKENS)
    sizes = sorted(prepare_runtime(model, settings).memory // 10**6 for model in SOAK_MODELS)
    cap = sum(sizes[:3]) - 1
    print(f"the models take {sizes} MB, and the cap is {cap} MB")
    assert sum(size + 1 for size in sizes[2:]) <= cap, "the two largest models do not fit together"
    return cap


def resident_mb(server: psutil.Process) -> float:
    """Adds up the server and its grammar workers, with the pages that they share counted once."""
    total = 0
    for process in (server, *server.children(recursive=True)):
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
    return total / 1e6


async def soak(url: str, server: psutil.Process, seconds: float, clients: int) -> bool:
    """Runs the load, prints what happened, and says whether the server passed."""
    outcomes = Counter()
    waits = []
    answers = defaultdict(set)
    memory = []
    most_loaded = 0

    async def loaded() -> list[str]:
        return list((await http.get("/stats")).json()["memory"]["models"])

    async def resident_when_idle() -> float:
        async with asyncio.timeout(IDLE_SECONDS + STARVED_SECONDS):
            while await loaded():
                await asyncio.sleep(0.5)
        await asyncio.sleep(2)
        return resident_mb(server)

    async def ask(rng: random.Random) -> str:
        model = rng.choice(SOAK_MODELS)
        route, body = soak_request(rng, model)
        leaves = rng.random() < 0.1
        began = time.monotonic()
        try:
            async with asyncio.timeout(rng.uniform(0, 3) if leaves else STARVED_SECONDS):
                reply = await http.post(route, json=body | {"model": model})
        except TimeoutError:
            return "left while waiting" if leaves else f"FAILED: no answer in {STARVED_SECONDS} s"
        except httpx.HTTPError as error:
            return f"FAILED: {error!r}"
        if reply.status_code != 200:
            return f"FAILED {reply.status_code}: {reply.text[:200]}"
        waits.append(time.monotonic() - began)
        if not any(answer := answer_of(reply, is_stream=body.get("stream", False))):
            return f"FAILED, with nothing in it: {reply.text[:200]}"
        answers[model, json.dumps(body)].add(json.dumps(answer))
        return "answered"

    async def client(number: int) -> None:
        rng = random.Random(number)
        while time.monotonic() < end:
            outcome = await ask(rng)
            outcomes[outcome] += 1

    async with client_of(url) as http:
        before = await resident_when_idle()
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            for number in range(clients):
                group.create_task(client(number))
            while time.monotonic() < end:
                await asyncio.sleep(0.5)
                memory.append(resident_mb(server))
                most_loaded = max(most_loaded, len(await loaded()))
                if (status := (await http.get("/health")).status_code) != 200:
                    outcomes[f"FAILED: /health said {status}"] += 1
        after = await resident_when_idle()
        families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    loads = sum(each.value for each in samples if each.name == "octavo_model_loads_total")
    errors = sum(
        s.value for s in samples if s.name == "octavo_requests_total" and s.labels["status"] >= "500"
    )
    changed = sum(len(each) > 1 for each in answers.values())
    fifths = [max(memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5]) for n in range(5)]
    print(*(f"{count:6} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    print(f"{loads:.0f} loads, at most {most_loaded} models at once, {errors:.0f} server errors")
    print(f"{changed} of {len(answers)} distinct requests ever got another answer")
    slow = quantiles(waits, n=100, method="inclusive")[-1]
    print(f"seconds to an answer: median {median(waits):.1f}, p99 {slow:.1f}, most {max(waits):.1f}")
    print("most resident MB in each fifth of the run:", *(f"{each:.0f}" for each in fifths))
    print(f"resident MB with no model loaded: {before:.0f} before the run, and {after:.0f} after it")
    has_failed = any(outcome.startswith("FAILED") for outcome in outcomes) or errors or changed
    return not has_failed and most_loaded == 2 and after - before <= MOST_KEPT_MEMORY * (max(memory) - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", choices=["share", "load", "soak"])
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--per-request", type=int, default=2000, help="texts")
    parser.add_argument("--tokens", type=int, default=1000, help="of the chat's reply")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=50)
    arguments, flags = parser.parse_known_args()
    if arguments.test == "share":
        with serving(CHAT, EMBEDDER, "--no-speculation", *flags) as (_, url):
            asyncio.run(
                share(url, arguments.texts, arguments.per_request, arguments.tokens, arguments.rounds)
            )
    elif arguments.test == "load":
        with serving(CHAT, "--on-demand", "--idle-seconds=1", "--no-speculation", *flags) as (_, url):
            asyncio.run(load(url, arguments.tokens))
    else:
        flags += [
            f"--max-memory-mb={cap_for_two()}",
            f"--kv-cache-tokens={KV_CACHE_TOKENS}",
            f"--idle-seconds={IDLE_SECONDS}",
        ]
        with serving(*SOAK_MODELS, *flags) as (server, url):
            if not asyncio.run(
                soak(url, psutil.Process(server.pid), 60 * arguments.minutes, arguments.clients)
            ):
                sys.exit("FAILED")


if __name__ == "__main__":
    main()
