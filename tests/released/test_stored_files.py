"""What a release stored opens with the same meaning."""

import json
import shutil

import pytest

from tests.released import RELEASES, stored

ROUNDING = 1e-4  # of float32 sums, whose order depends on the machine's BLAS
MODELS = [model for release in RELEASES for model in sorted(release.glob("models/*.gguf"))]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.parts[-3]}-{model.stem}")
def test_a_quantized_model_gives_the_same_answers(model):
    expected = json.loads((model.parent.parent / "answers.json").read_text())[model.stem]
    actual = stored.answers(model)
    assert actual["exact"] == expected["exact"]
    for name, numbers in expected["numbers"].items():
        assert actual["numbers"][name] == pytest.approx(numbers, abs=ROUNDING), name


@pytest.mark.parametrize("kind", stored.PAGE_SETTINGS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_an_old_page_is_right_or_is_a_miss(tmp_path, release, kind):
    """It fails if what a page holds has changed and its name has not, as when keys are laid out anew."""
    folder = shutil.copytree(release / "kv-cache", tmp_path / "kv-cache")
    with stored.with_pages(release / "models/llama.gguf", folder, stored.PAGE_SETTINGS[kind]) as llm:
        _, from_pages = stored.next_token(llm)
        cached, computed = stored.next_token(llm, salt="no page has this")
    assert cached == 0
    assert from_pages == pytest.approx(computed, abs=stored.PAGE_ERROR)
