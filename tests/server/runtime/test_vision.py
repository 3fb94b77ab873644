"""Sizing a model that sees."""

import pytest

from octavo.server.errors import SettingsError
from octavo.server.runtime.startup import read_model, size_runtime
from octavo.server.settings import EngineSettings


def test_a_model_that_fits_only_without_its_tower_says_so(tiny_seer):
    def size(memory, **flags):
        settings = EngineSettings(**flags)
        return size_runtime(read_model(str(tiny_seer), settings), settings, memory)

    with pytest.raises(SettingsError, match=r"50 MB is available.*try --no-vision"):
        size(50_000_000)
    assert size(50_000_000, no_vision=True).model.vision is None
    with pytest.raises(SettingsError, match="try a smaller model"):
        size(1000)
    with pytest.raises(SettingsError, match="exceeds the model's context"):
        size(10**9, max_model_len=10**6)
