import pytest

from octavo.model.loader import load_model
from octavo.server.errors import SettingsError
from octavo.server.runtime.sizing import plan_capacity
from octavo.server.settings import EngineSettings

PAGE_BYTES = 16 * 2 * 2 * 64 * 2  # slots, layers, keys and values, width, float16


@pytest.fixture(scope="module")
def size(tiny_llama):
    plan = load_model(str(tiny_llama)).plan
    weights = sum(tensor.nbytes for tensor in plan.tensors())
    return lambda free_pages, **settings: plan_capacity(
        plan, EngineSettings(**settings), weights + free_pages * PAGE_BYTES
    )


@pytest.mark.parametrize(
    ("free_pages", "settings", "pages", "context"),
    [
        (10**6, {"max_num_seqs": 3}, 48, 256),
        (400, {}, 100, 256),
        (20, {}, 10, 160),
        (20, {"max_model_len": 256}, 16, 256),
        (400, {"kv_cache_tokens": 100}, 7, 112),
    ],
)
def test_one_sequence_always_fits(size, free_pages, settings, pages, context):
    capacity = size(free_pages, **settings)
    assert (capacity.pages, capacity.context) == (pages, context)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 257}, "exceeds the model's context of 256"),
        ({"max_model_len": 200, "kv_cache_tokens": 100}, "exceeds --kv-cache-tokens"),
        ({"kv_cache_tokens": 10**6}, "not enough memory"),
    ],
)
def test_what_cannot_fit_is_refused(size, settings, cause):
    with pytest.raises(SettingsError, match=cause):
        size(400, **settings)
