"""SmolVLM's real weights and template, at the default settings."""

import json

import pytest

from tests.support import pictures
from tests.support.image_files import image_part, saved, user
from tests.support.real import SMOLVLM
from tests.support.servers import serving
from tests.support.tiny import GOLDEN

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smolvlm():
    with serving(SMOLVLM, max_model_len=256, kv_cache_tokens=256) as server:
        yield server


def test_prompts_are_those_of_the_processor_in_transformers(smolvlm):
    recorded = json.loads((GOLDEN / "data/vision/real.json").read_text())
    for name, (image, question) in pictures.questions().items():
        messages = [user(image_part(saved(image, compress_level=1)), question)]
        tokens = smolvlm.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
        assert pictures.runs(tokens) == recorded[name]["ids"], name


def test_it_reads_a_word_and_names_a_colour(smolvlm):
    sign = image_part(pictures.sign(600, 300, "HELLO", paper="yellow"), detail="low")
    for question, word in (("What does it say?", "hello"), ("What colour is the background?", "yellow")):
        assert word in smolvlm.chat([user(sign, question)]).choices[0].message.content.lower()
