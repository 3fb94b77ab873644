"""Loads an OpenAI-compatible server, and measures what its users would see."""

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

from octavo.server.cli.http_client import Client
from octavo.server.errors import RequestError
from octavo.server.progress import Report

log = logging.getLogger("octavo")

# One token each in any English vocabulary, so that a prompt's length is known without a tokenizer.
_WORDS = """the of and to in is that for it as was with be by on not he this are or his from at which but have
an had they you were their one all we can her has there been if more when will would who so no time people
year way day man thing life child world school state family group country problem hand part place case week
work night point home water room mother area money story fact month book eye job word side kind head house"""


@dataclass(frozen=True)
class Workload:
    users: int = 1
    input_tokens: int = 128  # in each prompt, after the shared prefix
    output_tokens: int = 128
    shared_tokens: int = 0  # a new prefix for each round, the same for all users


@dataclass(frozen=True)
class _Timing:
    sent: float
    arrivals: list[float]  # of the chunks with text, or else of the reply's end
    usage: dict[str, Any]


class Target:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        self._client = Client(url, model, api_key)

    def measure(
        self, workload: Workload, rounds: int, report: Report = lambda done, total: None
    ) -> dict[str, float | None]:
        """In each round all users send one request at once. Prompts are random, so no cache has seen them."""
        timings: list[_Timing] = []
        seconds = 0.0
        with self._client.explained():
            for _ in range(rounds):
                shared, started = _words(workload.shared_tokens), time.perf_counter()
                prompts = [shared + _words(workload.input_tokens) for _ in range(workload.users)]
                for timing in self._ask_together(prompts, workload.output_tokens):
                    timings.append(timing)
                    report(len(timings), rounds * workload.users)
                seconds += time.perf_counter() - started
            return _summary(timings, seconds)

    def _ask_together(self, prompts: list[str], tokens: int) -> Iterator[_Timing]:
        """On daemon threads, so that Ctrl-C or one user's error does not wait for the other replies."""
        outcomes: queue.SimpleQueue[_Timing | Exception] = queue.SimpleQueue()

        def ask(prompt: str) -> None:
            try:
                outcomes.put(self._ask(prompt, tokens))
            except Exception as error:
                outcomes.put(error)

        for prompt in prompts:
            threading.Thread(target=ask, args=(prompt,), daemon=True).start()
        for _ in prompts:
            if isinstance(outcome := outcomes.get(), Exception):
                raise outcome
            yield outcome

    def _ask(self, prompt: str, tokens: int) -> _Timing:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 1.0, "top_p": 0.95}
        usage: dict[str, Any] = {}
        sent, arrivals = time.perf_counter(), []
        for chunk in self._client.stream("/completions", body):
            arrivals += [time.perf_counter() for choice in chunk.get("choices", ()) if choice.get("text")]
            usage = chunk.get("usage") or usage
        if not {"prompt_tokens", "completion_tokens"} <= usage.keys():
            raise RequestError(
                f"{self._client.base} reports no usage in its streams, so tokens cannot be counted"
            )
        if (count := usage["completion_tokens"]) < tokens:
            log.warning(
                "A reply had %d tokens of %d. The context may be full, or ignore_eos unknown.", count, tokens
            )
        return _Timing(sent, arrivals or [time.perf_counter()], usage)


def _words(count: int) -> str:
    return "".join(f" {word}" for word in random.choices(_WORDS.split(), k=count))


def _summary(timings: list[_Timing], seconds: float) -> dict[str, float | None]:
    """Token counts are the server's own, since a chunk may hold several tokens."""
    waits = [timing.arrivals[0] - timing.sent for timing in timings]
    gaps = [later - earlier for timing in timings for earlier, later in pairwise(timing.arrivals)]
    inputs, outputs = (sum(t.usage[f"{kind}_tokens"] for t in timings) for kind in ("prompt", "completion"))
    return {
        "requests": len(timings),
        "input_tokens": inputs,
        "output_tokens": outputs,
        "seconds": seconds,
        "first_token_ms_median": 1000 * median(waits),
        "first_token_ms_p99": 1000 * _p99(waits),
        "inter_token_ms_median": 1000 * median(gaps) if gaps else None,
        "inter_token_ms_p99": 1000 * _p99(gaps) if gaps else None,
        "input_tokens_per_second": inputs / seconds,
        "output_tokens_per_second": outputs / seconds,
        "decode_tokens_per_second_per_user": (outputs - len(timings)) / sum(gaps) if gaps else None,
    }


def _p99(values: list[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]
