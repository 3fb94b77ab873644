from dataclasses import replace

import pytest

from octavo.model.loader import load_model
from octavo.server.errors import SettingsError
from octavo.server.runtime.sizing import plan_capacity
from octavo.server.settings import EngineSettings
from tests.support import tiny
from tests.support.simulation import Simulation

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


@pytest.mark.parametrize(("case", "window"), [("gemma3", 13), ("qwen3_5", None), ("lfm3", 13)])
def test_the_kinds_of_cache_together_reserve_no_more_than_a_ulimit_allows(tmp_path, case, window):
    folder = tiny.write_model(tmp_path, case)
    tiny.edit_json(folder / "config.json", max_position_embeddings=10**7)
    plan = load_model(str(folder)).plan
    room = 10**8

    def sized(address_space):
        capacity = plan_capacity(plan, EngineSettings(max_num_seqs=1), room, address_space=address_space)
        return capacity, sum(
            cache.slot_bytes * capacity.slots(capacity.kind_of(cache)) for cache in plan.caches
        )

    assert sized(10 * room) == sized(None)
    assert sized(None)[0].window == window
    assert sized(room)[1] < room


def test_a_ulimit_holds_as_many_tokens_as_it_would_with_no_window(tmp_path):
    plan = load_model(str(tiny.write_model(tmp_path, "gemma3"))).plan
    room = sum(tensor.nbytes for tensor in plan.tensors()) + 1000 * 3 * PAGE_BYTES
    capacity = plan_capacity(plan, EngineSettings(kv_cache_tokens=16_000), room, address_space=room)
    assert (capacity.pages, capacity.window_pages) == (1000, 0)


def test_a_window_lets_a_longer_sequence_fit(tmp_path):
    """Five of this model's six layers have a window of 13, which a step of 512 tokens passes through."""
    folder = tiny.write_model(tmp_path, "gemma3")
    tiny.edit_json(folder / "config.json", max_position_embeddings=16_000)
    plan = load_model(str(folder)).plan
    layer_bytes = PAGE_BYTES // 2
    memory = sum(tensor.nbytes for tensor in plan.tensors()) + 1200 * layer_bytes
    settings = EngineSettings(max_model_len=16_000)
    assert plan_capacity(plan, settings, memory).cache_bytes == (1000 + 5 * 38) * layer_bytes
    with pytest.raises(SettingsError, match="not enough memory"):
        plan_capacity(plan, EngineSettings(max_model_len=16_000, backend="webgpu"), memory)


def test_states_are_budgeted_beside_the_tokens_asked_for(tmp_path):
    plan = load_model(str(tiny.write_model(tmp_path, "qwen3_5"))).plan
    capacity = plan_capacity(plan, EngineSettings(kv_cache_tokens=256), 1 << 30)
    sizes = capacity.slot_bytes(plan.caches)
    assert (capacity.context, capacity.cache_bytes) == (256, 16 * sizes["full"] + 5 * sizes["recurrent"])


def test_an_encoders_context_leaves_room_for_its_activations(tmp_path):
    folder = tiny.write_model(tmp_path, "embeddinggemma")
    tiny.edit_json(folder / "config.json", max_position_embeddings=10**6)
    plan = load_model(str(folder)).plan
    capacity = plan_capacity(plan, EngineSettings(), 1 << 30)
    widest = max(op.out.width for op in plan.ops)
    assert 1 << 26 < 4 * widest * capacity.context < 1 << 28


def test_a_step_adds_at_most_a_fifth_to_what_a_windowed_model_needs(tmp_path):
    """As in Gemma 4's 26B and 31B, the layers with a window of 1,024 have ten times the others' keys."""
    case = tiny.families()["gemma3"]
    config = case["config"] | {"max_position_embeddings": 16_000, "sliding_window": 1024}
    plan = load_model(str(tiny.write_model(tmp_path, "gemma3", case | {"config": config}))).plan
    windowed = [op for op in plan.attentions() if op.window]
    plan = replace(plan, ops=(*windowed, *plan.ops))
    capacity = plan_capacity(plan, EngineSettings(), 1 << 32)
    sizes = capacity.slot_bytes(plan.caches)
    assert sizes["window"] == 10 * sizes["full"]
    simulation = Simulation(pages=5000, context=16_000, window=1024, tokens=capacity.tokens)
    simulation.run([1] * 15_990, 5)
    window_pages = sum(kind == "window" for kind, _ in simulation.memory)
    assert 1000 + 10 * window_pages <= 1.2 * (1000 + 10 * 64)
