"""All that is particular to a family is in its record."""

import re
from pathlib import Path

import pytest

import octavo.model
from octavo.model.families import FAMILIES

MODEL = Path(octavo.model.__file__).parent
# The legacy formats are left out, since each of their files holds a Llama by definition.
GENERIC_FILES = [
    MODEL / "weights/checkpoint.py",
    *sorted(path for path in MODEL.glob("formats/**/*.py") if path.parent.name != "legacy"),
]
# These are programs, file formats and a kind of RoPE scaling.
OTHER_THINGS = re.compile(r'llama\.cpp|llama2\.?c|Ollama|[Jj]lama|"llama3"')
# GGUF names each tokenizer algorithm after a model, whichever family uses it.
ALGORITHMS = re.compile(r'"(gpt2|llama|bert)"')
TOKENIZER_FILES = ("vocabulary.py", "sentencepiece.py")


@pytest.mark.parametrize("path", GENERIC_FILES, ids=lambda path: str(path.relative_to(MODEL)))
def test_the_formats_know_no_familys_name(path):
    text = OTHER_THINGS.sub("", path.read_text())
    if path.name in TOKENIZER_FILES:
        text = ALGORITHMS.sub("", text)
    names = [(family.name, family.model_type, family.gguf.architecture) for family in FAMILIES.values()]
    stems = {re.match("[a-z]+", name.lower())[0] for each in names for name in each}
    assert not stems & set(re.findall("[a-z]+", text.lower()))


def test_one_file_unwraps_a_multimodal_model():
    assert [path.name for path in MODEL.glob("**/*.py") if '"text_config"' in path.read_text()] == [
        "config.py"
    ]
