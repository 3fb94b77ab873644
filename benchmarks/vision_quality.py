"""Compares SmolVLM-256M's greedy replies about ten pictures with those that transformers gave in float32.

    python -m benchmarks.vision_quality [MODEL] [--quantization auto] [--kv-type auto]

Run it from the project's root, since the pictures and the recorded replies are the tests'.
"""

import argparse
import json
from contextlib import closing

from octavo.model.loader import load_model
from tests.support import pictures, tiny
from tests.support.real import SMOLVLM


def main(model: str, quantization: str, kv_type: str, threads: int) -> None:
    loaded = load_model(model, quantization, kv_type=kv_type, vision=True)
    recorded = json.loads((tiny.GOLDEN / "data/vision/real.json").read_text())
    same = 0
    with closing(pictures.Viewer(loaded, threads)) as viewer:
        for name, (image, _) in pictures.questions().items():
            expected = recorded[name]["reply"]
            ids, tiles = pictures.expanded(loaded, recorded[name]["text"], [image])
            assert pictures.runs(ids) == recorded[name]["ids"], f"the prompt of {name} differs"
            reply = viewer.reply(ids, tiles, pictures.REPLY_TOKENS)
            same += reply == expected
            verdict = "" if reply == expected else f", not {loaded.tokenizer.decode(expected)!r}"
            print(f"{name:10} {len(ids):5} tokens  {loaded.tokenizer.decode(reply)!r}{verdict}", flush=True)
    print(f"{same} of {len(recorded)} replies are the same")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLVLM)
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--kv-type", default="f32")
    parser.add_argument("--threads", type=int, default=2)
    main(**vars(parser.parse_args()))
