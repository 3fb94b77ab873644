"""Loads an OpenAI-compatible server, and measures what its users would see."""

import json
import logging
import math
import queue
import random
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from itertools import pairwise
from statistics import median
from typing import Any

from octavo.server.errors import SettingsError

log = logging.getLogger("octavo")

# One token each in any English vocabulary, so that a prompt's length is known without a tokenizer.
_WORDS = """the of and to in is that for it as was with be by on not he this are or his from at which but have
an had they you were their one all we can her has there been if more when will would who so no time people
year way day man thing life child world school state family group country problem hand part place case week
work night point home water room mother area money story fact month book eye job word side kind head house"""
_TIMEOUT_SECONDS = 3600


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
        if not url.startswith(("http://", "https://")):
            raise SettingsError(f"the URL must start with http:// or https://, not {url!r:.80}")
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        if model is None:
            with self._explained(), self._open("/models") as response:
                model = json.load(response)["data"][0]["id"]
        self.model = model

    def measure(self, workload: Workload, rounds: int) -> dict[str, float | None]:
        """In each round all users send one request at once. Prompts are random, so no cache has seen them."""
        timings: list[_Timing] = []
        seconds = 0.0
        with self._explained():
            for _ in range(rounds):
                shared, started = _words(workload.shared_tokens), time.perf_counter()
                prompts = [shared + _words(workload.input_tokens) for _ in range(workload.users)]
                timings += self._ask_together(prompts, workload.output_tokens)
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
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        body |= {"temperature": 1.0, "top_p": 0.95, "stream": True, "stream_options": {"include_usage": True}}
        usage: dict[str, Any] = {}
        sent, arrivals = time.perf_counter(), []
        with self._open("/completions", json.dumps(body).encode()) as response:
            for line in response:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    now, chunk = time.perf_counter(), json.loads(line[5:])
                    if chunk.get("error"):
                        raise SettingsError(f"{self._base} failed in mid-stream: {chunk['error']!r:.300}")
                    arrivals += [now for choice in chunk.get("choices", ()) if choice.get("text")]
                    usage = chunk.get("usage") or usage
        if not {"prompt_tokens", "completion_tokens"} <= usage.keys():
            raise SettingsError(f"{self._base} reports no usage in its streams, so tokens cannot be counted")
        if (count := usage["completion_tokens"]) < tokens:
            log.warning(
                "A reply had %d tokens of %d. The context may be full, or ignore_eos unknown.", count, tokens
            )
        return _Timing(sent, arrivals or [time.perf_counter()], usage)

    def _open(self, route: str, body: bytes | None = None) -> Any:
        request = urllib.request.Request(self._base + route, body, self._headers)
        return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SettingsError:
            raise
        except urllib.error.HTTPError as error:
            reply = error.read(300).decode(errors="replace")
            raise SettingsError(f"{self._base} answered {error.code}: {reply!r}") from None
        except (OSError, HTTPException) as error:
            raise SettingsError(f"cannot reach {self._base}: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SettingsError(
                f"{self._base} does not answer as OpenAI's API does: {error!r:.200}"
            ) from None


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
