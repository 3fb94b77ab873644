"""Which models are in memory, as requests come and go."""

import asyncio
import gc
import shutil
import threading
import weakref
from contextlib import AsyncExitStack, closing
from dataclasses import replace

import pytest

from octavo.server.errors import RequestError, SettingsError
from octavo.server.runtime import machine
from octavo.server.runtime.registry import residency, start_registry
from octavo.server.runtime.registry.specs import model_specs
from octavo.server.runtime.startup import Runtime
from octavo.server.settings import EngineSettings, ModelSpec, RegistrySettings
from tests.support import tiny
from tests.support.engines import registry_of
from tests.support.servers import eventually

HOLDS_TWO = {"kv_cache_tokens": 10_000, "max_memory_mb": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("four")
    for name in "abcd":
        shutil.copytree(tiny_llama, folder / name)
    return folder


@pytest.fixture(autouse=True)
def small_heap():
    """Each unloading runs the collector, which would otherwise walk all that earlier tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


def run(scenario, *models, **keywords):
    async def hosted():
        async with registry.running(), asyncio.timeout(60):
            await scenario(registry)

    with registry_of(*models, **keywords) as registry:
        asyncio.run(hosted())


def loaded(registry):
    return "".join(sorted(model.name for model in registry.known() if model.runtime))


async def touch(registry, name):
    async with registry.use(name, "chat"):
        await asyncio.sleep(0)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_the_least_recently_used_makes_room_and_its_memory_is_freed(folder):
    async def scenario(registry):
        assert loaded(registry) == "ab"
        b = registry.listed[1]
        parts = [weakref.ref(each) for each in (b.runtime.engine.backend, b.runtime.model.tokenizer)]
        context = b.description.context
        for name in "bac":
            await touch(registry, name)
        assert (loaded(registry), [part() for part in parts]) == ("ac", [None, None])
        await touch(registry, "b")
        assert (loaded(registry), b.description.context) == ("bc", context)

    gc.disable()
    try:
        run(scenario, *(folder / name for name in "abc"), **HOLDS_TWO)
    finally:
        gc.enable()


def test_first_requests_share_one_load_while_a_loaded_model_goes_on(folder, monkeypatch):
    may_start = threading.Event()

    async def scenario(registry):
        start = registry.loader.start
        monkeypatch.setattr(registry.loader, "start", lambda config: may_start.wait(60) and start(config))
        firsts = [asyncio.create_task(touch(registry, "b")) for _ in range(5)]
        b, _ = await registry.find("b", "chat")
        await until(lambda: len(b.waiters) == 5)
        firsts.pop().cancel()
        await touch(registry, "a")
        may_start.set()
        await asyncio.gather(*firsts)
        assert (b.loads, b.users, b.waiters) == (1, 0, [])

    run(scenario, folder / "a", models_dir=folder)


def test_a_busy_model_drains_and_is_not_unloaded_before_its_requests_end(folder):
    async def scenario(registry):
        a, b, _ = registry.listed
        async with AsyncExitStack() as streams:
            await streams.enter_async_context(registry.use("b", "chat"))
            async with registry.use("a", "chat"):
                wants_c = asyncio.create_task(touch(registry, "c"))
                await until(lambda: a.is_draining)
                wants_a = asyncio.create_task(touch(registry, "a"))
                await until(lambda: a.waiters)
                await touch(registry, "b")
                assert (loaded(registry), wants_c.done()) == ("ab", False)
            await asyncio.gather(wants_c, wants_a)
            assert (loaded(registry), a.loads, b.loads) == ("ab", 2, 1)

    run(scenario, *(folder / name for name in "abc"), **HOLDS_TWO)


def test_a_long_stream_holds_up_no_model_that_another_can_make_room_for(folder, monkeypatch):
    monkeypatch.setattr(residency, "_PATIENCE_SECONDS", 0.05)

    async def scenario(registry):
        a, b, _ = registry.listed
        async with registry.use("a", "chat"):
            async with registry.use("b", "chat"):
                wants_c = asyncio.create_task(touch(registry, "c"))
                await until(lambda: a.is_draining and b.is_draining)
            await asyncio.gather(wants_c, touch(registry, "a"))
            assert (loaded(registry), a.loads) == ("ac", 1)

    run(scenario, *(folder / name for name in "abc"), **HOLDS_TWO)


def test_a_model_that_has_drained_counts_towards_the_room_beside_a_long_stream(folder, monkeypatch):
    monkeypatch.setattr(residency, "_PATIENCE_SECONDS", 0.05)
    settings = EngineSettings(backend="numpy", kv_cache_tokens=10_000)
    specs = [ModelSpec(str(folder / name), settings) for name in "abc"]
    specs.append(ModelSpec(str(folder / "d"), replace(settings, kv_cache_tokens=20_000)))

    async def scenario(registry):
        a, b, c, _ = registry.listed
        async with registry.running(), asyncio.timeout(60), registry.use("a", "chat"):
            async with registry.use("c", "chat"):
                async with registry.use("b", "chat"):
                    wants_d = asyncio.create_task(touch(registry, "d"))
                    await until(lambda: a.is_draining and b.is_draining)
                await until(lambda: c.is_draining)
            await wants_d
            assert loaded(registry) == "ad"

    with closing(start_registry(specs, RegistrySettings(max_memory_mb=18), settings)) as registry:
        asyncio.run(scenario(registry))


def test_nothing_drains_for_a_client_that_has_left(folder):
    async def scenario(registry):
        async with registry.use("a", "chat"), registry.use("b", "chat"):
            wants_c = asyncio.create_task(touch(registry, "c"))
            await until(lambda: registry.listed[0].is_draining)
            wants_c.cancel()
            await touch(registry, "a")
        assert (loaded(registry), registry.listed[2].loads) == ("ab", 0)

    run(scenario, *(folder / name for name in "abc"), **HOLDS_TWO)


def test_no_model_starves_behind_two_that_are_never_idle(folder):
    async def scenario(registry):
        async def keep_busy(name):
            while True:
                await touch(registry, name)
                assert sum(model.memory for model in registry.known()) <= registry.loader.budget

        crowd = [asyncio.create_task(keep_busy(name)) for name in "aaabbb"]
        await until(lambda: loaded(registry) == "ab")
        await asyncio.gather(touch(registry, "c"), touch(registry, "d"))
        assert all(task.cancel() for task in crowd)

    run(scenario, models_dir=folder, **HOLDS_TWO)


def test_a_model_that_cannot_fit_is_refused_and_unloads_nothing(folder, tmp_path):
    config = tiny.write_model(tmp_path / "large") / "config.json"
    layers = tiny.families()["llama"]["config"]["num_hidden_layers"]
    shapes = tiny.families()["llama"]["shapes"]
    first = {name: shape for name, shape in shapes.items() if ".0." in name}
    more = {name.replace(".0.", f".{n}."): shape for n in range(3 * layers) for name, shape in first.items()}
    tiny.write_weights(config.parent, shapes | more, "llama")
    tiny.edit_json(config, num_hidden_layers=3 * layers)

    async def scenario(registry):
        with pytest.raises(RequestError, match="'large' cannot be loaded: not enough memory") as raised:
            await touch(registry, "large")
        assert (raised.value.status, loaded(registry)) == (400, "a")

    run(scenario, folder / "a", models_dir=tmp_path, **HOLDS_TWO)


def test_memory_that_another_program_has_taken_is_a_503(folder, monkeypatch):
    async def scenario(registry):
        monkeypatch.setattr(machine, "available_memory", lambda: 1000)
        with pytest.raises(RequestError, match=r"lack of memory.*1\.0 kB is free") as raised:
            await touch(registry, "a")
        assert raised.value.status == 503

    run(scenario, models_dir=folder)


def test_stopping_tells_the_requests_that_wait_for_a_model(folder):
    async def scenario(registry):
        async with registry.use("a", "chat"), registry.use("b", "chat"):
            wants_c = asyncio.create_task(touch(registry, "c"))
            await until(lambda: registry.listed[2].waiters)
            registry.stop()
            with pytest.raises(RequestError, match="has stopped"):
                await wants_c

    run(scenario, *(folder / name for name in "abc"), **HOLDS_TWO)


def test_a_model_that_is_being_unloaded_at_the_end_is_still_closed(folder, monkeypatch, caplog):
    closed = []
    monkeypatch.setattr(Runtime, "close", lambda runtime: closed.append(runtime.model.name))

    async def scenario(registry):
        while loaded(registry):
            await asyncio.sleep(0)

    run(scenario, folder / "a", idle_seconds=0)
    eventually(lambda: closed == ["a"])
    assert not caplog.records


def test_listed_models_share_the_memory_so_that_all_are_loaded(folder):
    with registry_of(*(folder / name for name in "abcd"), max_memory_mb=6) as registry:
        assert loaded(registry) == "abcd"
        assert sum(model.memory for model in registry.listed) <= 6_000_000


def test_a_setting_of_one_model_is_the_firsts_alone():
    first, second = model_specs(["a", "b"], EngineSettings(revision="v1", quantization="q4_0"), ["x", "*"])
    assert (first.settings.revision, first.names) == ("v1", ("x", "*"))
    assert (second.settings, second.names) == (EngineSettings(quantization="q4_0"), ("*",))
    with pytest.raises(SettingsError, match="--revision is for the first MODEL"):
        model_specs([], EngineSettings(revision="v1"), [])


def test_a_name_that_two_models_have_is_refused(folder):
    with pytest.raises(SettingsError, match="two are called 'b'"):
        registry_of(folder / "a", folder / "b", names=["b"])
