"""What one demanding request does to a short JSON request beside it, and to the server's memory.

    python benchmarks/isolation.py [MODEL] [--cases NAME...]

Each case has a new server on loopback. The short request is sent again and again until the demanding ones
end, or for 12 s. Memory is the sum of the resident sizes of the server and its children, so it counts shared
pages once for each. A server that grows by 3 GB is killed.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import time
from statistics import median
from typing import Any, NamedTuple

import httpx
import psutil
from servers import serving

MOST_SECONDS = 12
MOST_GROWTH = 3e9
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
SHORT = {
    "messages": [{"role": "user", "content": "Which city is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 24,
    "response_format": {
        "type": "json_schema",
        "json_schema": {"schema": {"properties": {"city": {"type": "string"}}, "required": ["city"]}},
    },
}


class Case(NamedTuple):
    route: str
    bodies: list[dict[str, Any]]
    flags: tuple[str, ...] = ()


def constrained(copies: int = 1, n: int = 1, **outputs: Any) -> Case:
    body = {"prompt": "1", "max_tokens": 200, "n": n, "structured_outputs": outputs}
    return Case(COMPLETIONS, [body] * copies)


def ids(count: int, seed: int = 0) -> list[int]:
    return [100 + (7919 * (n + 1) * (seed + 1)) % 30_000 for n in range(count)]


def cases() -> dict[str, Case]:
    user = [{"role": "user", "content": "Hello"}]
    endless = {"max_tokens": 4000, "ignore_eos": True}
    patterns = {
        "type": "object",
        "patternProperties": {f"^k{n}_.*$": {"type": "integer"} for n in range(1000)},
    }
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]
    parameters = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(3)}}
    tools = [{"function": {"name": f"t{n}", "parameters": parameters}} for n in range(100)]
    looping = "{% for a in range(100000) %}{% for b in range(turns | default(0)) %}{% endfor %}{% endfor %}"
    template = (
        "{% if turns %}" + looping + "{% endif %}{{ ' ' * width | default(0) }}{{ messages[0].content }}"
    )
    return {
        "endless rule": constrained(
            grammar='start: /[0-9]/ /[0-9]/ p::0x0\np::_ : p::incr([0:64]) "a" | "b"'
        ),
        "optional letters": constrained(regex="a?" * 60_000 + "b"),
        "pattern properties": constrained(2, json=patterns),
        "long forced text": constrained(n=64, regex="a{200000}"),
        "embeddings": Case("/v1/embeddings", [{"input": [ids(200, n) for n in range(2000)]}]),
        "small cache": Case(
            COMPLETIONS,
            [{"prompt": ids(400), "n": 8, "max_tokens": 40, "ignore_eos": True}, {"prompt": ids(700, 1)}],
            ("--kv-cache-tokens=1024",),
        ),
        "many waiting": Case(
            COMPLETIONS,
            [{"prompt": ids(4000, n), "n": 64, **endless} for n in range(200)],
            ("--kv-cache-tokens=8192",),
        ),
        "spaces": Case("/tokenize", [{"prompt": " " * 15_000_000}]),
        "echo": Case(
            COMPLETIONS, [{"prompt": [" " * 240_000] * 16, "n": 128, "echo": True, "max_tokens": 0}]
        ),
        "stops": Case(
            COMPLETIONS,
            [
                {
                    "prompt": "a",
                    "n": 16,
                    "logit_bias": {"81": 100},
                    "stop": ["a" * 1020 + f"{n:04}" for n in range(64)],
                    **endless,
                }
            ],
        ),
        "endless forced text": constrained(regex="[0-9](((a{1000}){1000}){1000})"),
        "forced pattern": constrained(json={"type": "string", "pattern": "^[0-9]((a{2000}){2000}){2000}$"}),
        "doubling schema": constrained(json={"$ref": "#/$defs/d0", "$defs": doubling | {"d40": {}}}),
        "product of choices": constrained(json={"type": "object", "allOf": choices}),
        "deep grammar": constrained(grammar="start: " + "(" * 90_000 + '"a"' + ")" * 90_000),
        "slow masks": constrained(n=64, regex="(.*a.{12}){3}"),
        "ambiguous grammar": constrained(n=16, grammar="start: s\ns: s s | s s s | /[a-z ]/"),
        "twenty bad grammars": constrained(20, regex="a?" * 6000 + "b"),
        "many grammars waiting": Case(CHAT, [{"messages": user, "tools": tools, "max_tokens": 4}] * 60),
        "digits": Case("/tokenize", [{"prompt": "1" * 2_000_000}] * 2),
        "almost spaces": Case("/tokenize", [{"prompt": " " * 2_000_000}] * 2),
        "many long prompts": Case(COMPLETIONS, [{"prompt": [" the" * 2000] * 2000}]),
        "repeated query": Case("/v1/rerank", [{"query": " " * 200_000, "documents": ["a"] * 2000}]),
        "almost control tokens": Case(CHAT, [{"messages": [{"role": "user", "content": "<|" * 1_000_000}]}]),
        "lone surrogates": Case("/tokenize", [{"prompt": "a", "user": "\ud83d" * 2_500_000}]),
        "scored prompts": Case(
            COMPLETIONS, [{"prompt": ids(4000), "echo": True, "logprobs": 20, "n": 64, "stream": True}]
        ),
        "costly sampling": Case(
            COMPLETIONS, [{"prompt": "a", "n": 128, "typical_p": 0.99, "temperature": 2, **endless}]
        ),
        "long prompt": Case(COMPLETIONS, [{"prompt": ids(8000)}]),
        "looping template": Case(
            CHAT,
            [{"messages": user, "chat_template_kwargs": {"turns": 100_000}}],
            (f"--chat-template={template}",),
        ),
        "swelling template": Case(
            CHAT,
            [{"messages": user, "chat_template_kwargs": {"width": 10**10}}],
            (f"--chat-template={template}",),
        ),
    }


def resident(server: psutil.Process) -> int:
    total = 0
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


async def measure(name: str, case: Case, server: psutil.Process, url: str) -> bool:
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, limits=limits) as http:
        numbers = itertools.count()

        async def short() -> float:
            began = time.perf_counter()
            (await http.post(CHAT, json=SHORT | {"cache_salt": str(next(numbers))})).raise_for_status()
            return time.perf_counter() - began

        async def demanding(content: bytes) -> str:
            began = time.perf_counter()
            async with http.stream("POST", case.route, content=content) as reply:
                start = b""
                async for data in reply.aiter_raw():
                    start = start or data
            cause = json.loads(start)["error"]["message"][:70] if reply.is_error else ""
            return f"{reply.status_code} after {time.perf_counter() - began:.1f} s {cause}"

        async def watch() -> None:
            nonlocal growth
            while growth < MOST_GROWTH:
                growth = max(growth, resident(server) - before)
                await asyncio.sleep(0.02)
            server.kill()

        usual = median([await short() for _ in range(5)])
        contents = [json.dumps(body).encode() for body in case.bodies]
        before = resident(server)
        growth = 0
        times = []
        watcher = asyncio.create_task(watch())
        requests = [asyncio.create_task(demanding(content)) for content in contents]
        end = time.monotonic() + MOST_SECONDS
        while not times or (time.monotonic() < end and not all(each.done() for each in requests)):
            await asyncio.sleep(0.05)
            times.append(await short())
        outcome = requests[0].result() if requests[0].done() else "still running"
        for task in (watcher, *requests):
            task.cancel()
        await asyncio.gather(watcher, *requests, return_exceptions=True)
    passed = max(times) <= 6 * usual + 2 and growth < 700e6
    print(
        f"{'ok  ' if passed else 'MISS'} {name:22} usual {usual:.2f} s, worst {max(times):5.2f} s, "
        f"{growth / 1e6:+4.0f} MB; {outcome}",
        flush=True,
    )
    return passed


def main() -> None:
    known = cases()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=known, default=list(known), metavar="NAME")
    arguments = parser.parse_args()
    for name in arguments.cases:
        with serving(arguments.model, *known[name].flags) as (process, url):
            try:
                asyncio.run(measure(name, known[name], psutil.Process(process.pid), url))
            except httpx.HTTPError as error:
                print(f"MISS {name:22} {error!r:.100}", flush=True)


if __name__ == "__main__":
    main()
