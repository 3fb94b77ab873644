"""The load generator of `octavo bench`, for any OpenAI-compatible server.

It measures time to first token (TTFT), inter-token latency (ITL) and throughput, as the client sees them.
"""

import logging
import math
import queue
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

from octavo.server.cli.http_client import HttpClient
from octavo.server.errors import RequestError
from octavo.server.progress import ProgressCallback

log = logging.getLogger("octavo")

# One token each in any English vocabulary, so that a prompt's length is known without a tokenizer.
_WORDS = """the of and to in is that for it as was with be by on not he this are or his from at which but have
an had they you were their one all we can her has there been if more when will would who so no time people
year way day man thing life child world school state family group country problem hand part place case week
work night point home water room mother area money story fact month book eye job word side kind head house"""


@dataclass(frozen=True)
class Workload:
    """One round of load: how many users send a request at once, and how long the requests are."""

    users: int = 1
    input_tokens: int = 128  # in each prompt, after the shared prefix
    output_tokens: int = 128
    shared_tokens: int = 0  # a new prefix for each round, the same for all users


@dataclass(frozen=True)
class _RequestTiming:
    start_time: float
    chunk_times: list[float]  # when each chunk with text came; if none did, when the reply ended
    usage: dict[str, Any]


class LoadGenerator:
    """The server under test."""

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        self._client = HttpClient(url, model, api_key)

    def measure(
        self, workload: Workload, rounds: int, report: ProgressCallback = lambda done, total: None
    ) -> dict[str, float | None]:
        """Runs the workload for some rounds, and returns the metrics by name.

        Prompts are random, so no prefix cache has seen them before their round.
        """
        timings: list[_RequestTiming] = []
        seconds = 0.0
        with self._client.translating_errors():
            for _ in range(rounds):
                prefix = _random_words(workload.shared_tokens)
                started = time.perf_counter()
                prompts = [prefix + _random_words(workload.input_tokens) for _ in range(workload.users)]
                for timing in self._send_concurrently(prompts, workload.output_tokens):
                    timings.append(timing)
                    report(len(timings), rounds * workload.users)
                seconds += time.perf_counter() - started
            return _summarize(timings, seconds)

    def _send_concurrently(self, prompts: list[str], tokens: int) -> Iterator[_RequestTiming]:
        """Sends all the prompts at once, and yields their timings as they finish.

        The threads are daemons, so that Ctrl-C or one user's error does not wait for the other replies.
        """
        results: queue.SimpleQueue[_RequestTiming | Exception] = queue.SimpleQueue()

        def send(prompt: str) -> None:
            try:
                results.put(self._send(prompt, tokens))
            except Exception as error:
                results.put(error)

        for prompt in prompts:
            threading.Thread(target=send, args=(prompt,), daemon=True).start()
        for _ in prompts:
            if isinstance(result := results.get(), Exception):
                raise result
            yield result

    def _send(self, prompt: str, tokens: int) -> _RequestTiming:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 1.0, "top_p": 0.95}
        usage: dict[str, Any] = {}
        chunk_times = []
        start_time = time.perf_counter()
        for chunk in self._client.stream("/completions", body):
            chunk_times += [time.perf_counter() for choice in chunk.get("choices", ()) if choice.get("text")]
            usage = chunk.get("usage") or usage
        if not {"prompt_tokens", "completion_tokens"} <= usage.keys():
            raise RequestError(
                f"{self._client.base_url} reports no usage in its streams, so tokens cannot be counted"
            )
        if (count := usage["completion_tokens"]) < tokens:
            log.warning(
                "A reply had %d tokens of %d. The context may be full, or ignore_eos unknown.", count, tokens
            )
        return _RequestTiming(start_time, chunk_times or [time.perf_counter()], usage)


def _random_words(count: int) -> str:
    return "".join(f" {word}" for word in random.choices(_WORDS.split(), k=count))


def _summarize(timings: list[_RequestTiming], seconds: float) -> dict[str, float | None]:
    """Computes the metrics. Token counts are the server's own, since a chunk may hold several tokens."""
    ttfts = [timing.chunk_times[0] - timing.start_time for timing in timings]
    itls = [later - earlier for timing in timings for earlier, later in pairwise(timing.chunk_times)]
    inputs = sum(timing.usage["prompt_tokens"] for timing in timings)
    outputs = sum(timing.usage["completion_tokens"] for timing in timings)
    return {
        "requests": len(timings),
        "input_tokens": inputs,
        "output_tokens": outputs,
        "seconds": seconds,
        "first_token_ms_median": 1000 * median(ttfts),
        "first_token_ms_p99": 1000 * _p99(ttfts),
        "inter_token_ms_median": 1000 * median(itls) if itls else None,
        "inter_token_ms_p99": 1000 * _p99(itls) if itls else None,
        "input_tokens_per_second": inputs / seconds,
        "output_tokens_per_second": outputs / seconds,
        "decode_tokens_per_second_per_user": (outputs - len(timings)) / sum(itls) if itls else None,
    }


def _p99(values: list[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]
