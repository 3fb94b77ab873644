"""Sizing a model that sees."""

import pytest

from octavo.server.errors import SettingsError
from octavo.server.runtime.startup import read_model, size_runtime
from octavo.server.settings import EngineSettings
from tests.support.gguf_files import write_seeing_gguf


def test_a_model_that_fits_only_without_its_tower_serves_text(tiny_seer):
    def size(memory, **flags):
        settings = EngineSettings(**flags)
        return size_runtime(read_model(str(tiny_seer), settings), settings, memory)

    text = size(50_000_000, sampling_defaults='{"top_k": 3}').model
    assert text.vision is None
    assert "for which there is no memory" in text.checkpoint.notes[-1]
    assert text.checkpoint.sampling_defaults.size("top_k") == 3
    assert size(10**9).model.vision is not None
    assert size(50_000_000, no_vision=True).model.vision is None
    with pytest.raises(SettingsError, match="try a smaller model"):
        size(1000)
    with pytest.raises(SettingsError, match="exceeds the model's context"):
        size(10**9, max_model_len=10**6)


def test_a_tower_that_was_named_and_does_not_fit_is_refused(tmp_path):
    path = write_seeing_gguf(tmp_path, "idefics3", "Q8_0")
    settings = EngineSettings(mmproj=str(next(tmp_path.glob("mmproj*"))))
    with pytest.raises(SettingsError, match=r"50 MB is available.*try --no-vision"):
        size_runtime(read_model(str(path), settings), settings, 50_000_000)
