"""Measures what the window and recurrent caches save: an agent's rereading, and a long prompt's memory.

    python benchmarks/caches.py agent MODEL [--chat-template FILE]
    python benchmarks/caches.py window MODEL [--tokens 16000]

The agent's replies are the model's own. Its template should be one that rewrites past turns.
"""

import argparse
import random
from contextlib import closing
from itertools import takewhile

import psutil

from octavo.model.plan.caches import KvCache
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.request import Request, merge
from octavo.server.runtime.startup import start_runtime
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import Chat, Tool

TURNS = 20
WORDS = ["file", "test", "line", "error", "import", "return", "value", "path", "class", "name"]
TOOL = Tool("read", "Reads a file.", {"type": "object", "properties": {"path": {"type": "string"}}})


def run(engine, request):
    engine.add(request)
    deltas = []
    while engine.busy:
        deltas += [delta for _, delta in engine.step()]
    return merge(deltas)[0]


def agent(model: str, chat_template: str | None) -> None:
    """Each turn reasons and calls a tool. After every fourth, the user speaks, and earlier reasoning goes."""
    rng = random.Random(0)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    messages = [{"role": "system", "content": text(300)}, {"role": "user", "content": text(30)}]
    previous: list[int] = []
    excesses = []
    with closing(start_runtime(model, EngineSettings(chat_template=chat_template))) as runtime:
        for turn in range(TURNS):
            request = runtime.request_builder.chat(
                Chat(messages, [TOOL]), SamplingParams(seed=turn, max_tokens=24)
            )
            reply = run(runtime.engine, request)
            (prompt,) = request.prompts
            unchanged = sum(takewhile(bool, (a == b for a, b in zip(previous, prompt, strict=False))))
            computed = len(prompt) - reply.usage.cached_tokens
            excesses.append(computed - (len(prompt) - unchanged))
            print(
                f"turn {turn + 1}: {len(prompt)} tokens, {len(prompt) - unchanged} new, {computed} computed"
            )
            previous = prompt
            call = {"id": f"call{turn:05}", "function": {"name": "read", "arguments": {"path": text(2)}}}
            said = {"content": reply.text, "reasoning_content": reply.reasoning, "tool_calls": [call]}
            messages += [{"role": "assistant", **said}]
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": text(rng.randint(20, 120))}]
            if turn % 4 == 3:
                messages += [{"role": "user", "content": text(20)}]
    print(f"At worst, a turn computed {max(excesses)} tokens more than were new or rewritten.")


def window(model: str, tokens: int) -> None:
    with closing(start_runtime(model, EngineSettings(max_model_len=tokens + 16))) as runtime:
        plan = runtime.model.plan
        rng = random.Random(0)
        prompt = [rng.randrange(100, 10_000) for _ in range(tokens)]
        before = psutil.Process().memory_info().rss
        run(runtime.engine, Request([prompt], SamplingParams(max_tokens=16, ignore_eos=True)))
        grown = psutil.Process().memory_info().rss - before
        # Freed pages stay resident, so this is the most that the caches took at any moment.
        taken = runtime.engine.scheduler.caches.budget.resident
    caches = [cache for cache in plan.caches if isinstance(cache, KvCache)]
    needed = sum(cache.bytes_per_token * min(tokens, cache.window or tokens) for cache in caches)
    print(
        f"The caches took {taken / 1e6:.1f} MB: {taken / needed:.2f} times the {needed / 1e6:.1f} MB needed."
    )
    print(f"Keeping every page takes {tokens * plan.kv_bytes_per_token / 1e6:.0f} MB.")
    print(f"The whole process, with a step's buffers, grew by {grown / 1e6:.0f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["agent", "window"])
    parser.add_argument("model")
    parser.add_argument("--chat-template")
    parser.add_argument("--tokens", type=int, default=16_000)
    arguments = parser.parse_args()
    if arguments.case == "agent":
        agent(arguments.model, arguments.chat_template)
    else:
        window(arguments.model, arguments.tokens)
