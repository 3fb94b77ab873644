"""Compares SmolVLM-256M's greedy replies about ten pictures with those that transformers gave in float32.

    python -m benchmarks.vision_quality [MODEL] [--quantization none] [--kv-cache-dtype f32]

Run it from the project's root, since the pictures and the recorded replies are the tests'.
"""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import octavo
from tests.support import pictures, tiny
from tests.support.real import SMOLVLM

END_TOKEN = 49279  # <end_of_utterance>, which a chat's log-probabilities leave out


def results(model: str, **settings: Any) -> Iterator[tuple[str, octavo.Result]]:
    greedy = octavo.SamplingParams(temperature=0, max_tokens=pictures.REPLY_TOKENS)
    with octavo.LLM(model, progress=False, **settings) as llm:
        for name, (image, question) in pictures.questions().items():
            content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
            yield name, llm.chat([{"role": "user", "content": content}], greedy, logprobs=0)[0]


def main(model: str, **settings: Any) -> None:
    recorded = json.loads((tiny.GOLDEN / "data/vision/real.json").read_text())
    same_prompts = same_replies = 0
    for name, result in results(model, **settings):
        expected = recorded[name]
        reply = [each.token_id for each in result.outputs[0].logprobs or ()]
        is_same = reply == [token for token in expected["reply"] if token != END_TOKEN]
        same_prompts += pictures.runs(result.prompt_token_ids) == expected["ids"]
        same_replies += is_same
        verdict = "" if is_same else ", which differs"
        print(f"{name:10} {len(result.prompt_token_ids):5} tokens  {result.text!r}{verdict}", flush=True)
    print(f"Of {len(recorded)}, {same_prompts} prompts and {same_replies} replies are the same")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLVLM)
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    main(**vars(parser.parse_args()))
