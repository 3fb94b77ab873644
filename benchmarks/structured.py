"""Compares decode speed with a JSON schema, and with a tool on offer, against that of plain text.

    python benchmarks/structured.py [MODEL]

All three make up to 96 tokens from the same prompt, in turn. The time includes compiling the grammar.
"""

import sys
import time
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Literal

from pydantic import BaseModel, Field

from octavo.server.decoding.grammar.rules import json_rule
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.runtime.startup import Runtime, start_runtime
from octavo.server.settings import DEFAULT_MODEL, EngineSettings
from octavo.server.text.chat import Chat, Tool

ROUNDS = 7
MESSAGES = [{"role": "user", "content": "Give a detailed recipe for onion soup."}]


class Ingredient(BaseModel):
    name: str
    grams: int = Field(ge=1, le=5000)


class Recipe(BaseModel):
    title: str
    course: Literal["starter", "main", "dessert"]
    ingredients: list[Ingredient] = Field(min_length=3)
    steps: list[str] = Field(min_length=3)


def seconds_per_token(runtime: Runtime, kind: str, seed: int) -> float:
    schema = Recipe.model_json_schema()
    params = SamplingParams(seed=seed, temperature=0.7, max_tokens=96)
    prompt = runtime.request_builder.chat_tokens(Chat(MESSAGES))
    started = time.perf_counter()
    chat = Chat(MESSAGES, [Tool("save_recipe", parameters=schema)] if kind == "tools" else [])
    request = runtime.request_builder.chat(
        chat, params, content=json_rule("schema", schema) if kind == "schema" else None
    )
    runtime.engine.add(replace(request, prompts=[prompt]))
    tokens = 0
    while runtime.engine.busy:
        tokens += sum(delta.usage.completion_tokens for _, delta in runtime.engine.step() if delta.usage)
    return (time.perf_counter() - started) / tokens


def main(model: str = DEFAULT_MODEL) -> None:
    kinds = ("plain", "schema", "tools")
    with closing(start_runtime(model, EngineSettings(no_speculation=True))) as runtime:
        seconds_per_token(runtime, "schema", 0)  # caches the prompt, and loads the vocabulary for grammars
        rounds = [{kind: seconds_per_token(runtime, kind, seed) for kind in kinds} for seed in range(ROUNDS)]
    for kind in kinds:
        rate = median(1 / each[kind] for each in rounds)
        ratio = median(each["plain"] / each[kind] for each in rounds)
        print(f"{kind:7} {rate:6.1f} tok/s, {ratio:.3f}× the speed of plain text")


if __name__ == "__main__":
    main(*sys.argv[1:])
