"""Several models behind one URL: which one answers, what is said of each, and those found on demand."""

import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo.model.hub import download, parse_name
from octavo.server.runtime.registry import on_demand
from tests.released import RELEASES
from tests.support import tiny
from tests.support.adapters import write_adapter
from tests.support.mock_hub import mock_hub
from tests.support.servers import Turnstile, eventually, serving, serving_several, strict

MESSAGES = [{"role": "user", "content": "Hello"}]
GGUF = RELEASES[0] / "models" / "llama.gguf"
ROUTES = {
    "/v1/chat/completions": ({"messages": MESSAGES, "max_tokens": 1}, "talker"),
    "/v1/chat/completions/render": ({"messages": MESSAGES}, "talker"),
    "/v1/completions": ({"prompt": "a", "max_tokens": 1}, "base"),
    "/v1/completions/render": ({"prompt": "a"}, "base"),
    "/v1/responses": ({"input": "a", "max_output_tokens": 16}, "talker"),
    "/v1/responses/render": ({"input": "a"}, "talker"),
    "/v1/responses/input_tokens": ({"input": "a"}, "talker"),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 1}, "talker"),
    "/v1/messages/render": ({"messages": MESSAGES}, "talker"),
    "/v1/messages/count_tokens": ({"messages": MESSAGES}, "talker"),
    "/v1/embeddings": ({"input": "a"}, "embedder"),
    "/v1/rerank": ({"query": "a", "documents": ["b"]}, "reranker"),
    "/classify": ({"input": "a"}, "classifier"),
    "/tokenize": ({"prompt": "a"}, "base"),
    "/detokenize": ({"tokens": [5]}, "base"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    cases = {
        "embedder": "bert",
        "base": "llama",
        "classifier": "bert-classifier",
        "talker": "llama",
        "reranker": "qwen3-reranker",
        "other": "qwen3",
    }
    for name, case in cases.items():
        tiny.write_model(folder / name, case)
    tiny.edit_json(folder / "reranker" / "config.json", max_position_embeddings=1024)
    tiny.edit_json(folder / "base" / "tokenizer_config.json", chat_template=None)
    return folder


@pytest.fixture(scope="module")
def several(folder):
    names = ["embedder", "base", "classifier", "talker", "reranker", "other"]
    with serving_several(*(folder / name for name in names), max_model_len=1000) as server:
        yield server


def listing(server):
    return {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}


def figures(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([s.name.removeprefix("octavo_"), *s.labels.values()]): s.value for s in samples}


def test_models_are_listed_in_order_with_their_tasks(several):
    assert [(strict(card).id, card.tasks[0], card.loaded) for card in several.client.models.list()] == [
        ("embedder", "embed", True),
        ("base", "completion", True),
        ("classifier", "classify", True),
        ("talker", "chat", True),
        ("reranker", "rerank", True),
        ("other", "chat", True),
    ]
    assert several.http.get("/v1/models/reranker").json() == listing(several)["reranker"]


def test_every_route_takes_the_named_model_or_the_first_that_suits(several, caplog):
    paths = several.app.openapi()["paths"]
    assert {path for path, methods in paths.items() if "post" in methods} == set(ROUTES)
    caplog.set_level(logging.DEBUG, "octavo")
    expected = []
    for route, (body, default) in ROUTES.items():
        named = {"/classify": "reranker"}.get(route, "other")
        for name in (None, named):
            reply = several.http.post(route, json=body | {"model": name})
            assert reply.status_code == 200, reply.text
            assert f'"model":"{name or default}"' in reply.text or '"model"' not in reply.text
            expected.append((route, name or default))
        refused = several.http.post(route, json=body | {"model": "absent"})
        assert (refused.status_code, "'talker'" in refused.text) == (404, True)
        expected.append((route, None))

    def logged():
        lines = [record.fields for record in caplog.records if record.name == "octavo.requests"]
        return [(line["path"], line.get("model")) for line in lines]

    eventually(lambda: len(logged()) == len(expected))
    assert logged() == expected


def test_a_star_sends_an_unknown_name_to_the_first_that_suits(folder):
    with serving_several(folder / "embedder", folder / "talker", names=("vectors", "*")) as server:
        assert list(listing(server)) == ["vectors", "talker"]
        assert server.chat(model="gpt-4o").model == "gpt-4o"
        assert server.client.embeddings.create(model="ada", input="a").model == "vectors"


def test_metrics_and_stats_say_which_model_and_keep_their_totals(folder):
    with serving_several(folder / "talker", folder / "other", idle_seconds=0) as server:
        for name, count in [("talker", 3), ("other", 5), ("talker", 4)]:
            eventually(lambda: not server.http.get("/stats").json()["memory"]["models"])
            server.complete(model=name, max_tokens=count, ignore_eos=True)
        eventually(lambda: not any(card["loaded"] for card in listing(server).values()))
        shown = figures(server)
        stats = server.http.get("/stats", params={"model": "other"}).json()
    assert [shown[f"model_generated_tokens_total {name}"] for name in ("talker", "other")] == [7, 5]
    assert [shown[f"model_loads_total {name}"] for name in ("talker", "other")] == [3, 2]
    assert (shown["generated_tokens_total"], shown["model_requests_total talker 200"]) == (12, 2)
    assert (shown["model_loaded talker"], shown["kv_pages"], shown["engine_healthy"]) == (0, 0, 1)
    assert (stats["model"]["id"], stats["tokens"]["generated"], stats["caches"]) == ("other", 5, [])


def test_one_model_has_no_new_metrics(server):
    server.complete()
    assert not [name for name in figures(server) if name.startswith(("model_", "memory_"))]


def test_a_stream_keeps_its_model_loaded_until_its_end(folder, monkeypatch):
    with serving_several(folder / "talker", folder / "other", idle_seconds=3600) as server:
        talker, _ = server.service.registry.listed
        body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
        with Turnstile(talker.runtime, monkeypatch) as turnstile, server.posting(body) as client:
            turnstile.let_through(2)
            assert client.recv(100).startswith(b"HTTP/1.1 200")
            assert talker.users == 1
        eventually(lambda: talker.users == 0)


def test_an_engine_that_dies_harms_no_other_model(folder):
    with serving_several(folder / "talker", folder / "other") as server:
        server.service.registry.listed[0].runtime.engine.scheduler.schedule = None
        assert "has died" in server.refusal("/v1/completions", 503, prompt="a").message
        assert server.complete(model="other").choices
        assert server.http.get("/health").status_code == 503


def test_models_that_share_threads_give_the_bits_that_they_give_alone(folder, server):
    def completion(of, name):
        return of.complete(tiny.tokens(90), model=name, max_tokens=30, logprobs=3).choices[0].logprobs

    def vectors(of, name):
        texts = [tiny.tokens(5 + number % 40, str(number)) for number in range(100)]
        return of.http.post("/v1/embeddings", json={"model": name, "input": texts}).json()["data"]

    def workers():
        return {thread for thread in threading.enumerate() if thread.name.startswith("octavo-cpu")}

    with serving(folder / "embedder", threads=1) as alone:
        expected = [completion(server, "tiny"), vectors(alone, "embedder")]
    before = workers()
    models = (folder / "talker", folder / "embedder")
    with serving_several(*models, backend="cpu", threads=3) as both, ThreadPoolExecutor(6) as pool:
        assert len(workers() - before) == 2
        asked = [
            (pool.submit(completion, both, "talker"), pool.submit(vectors, both, "embedder")) for _ in "abc"
        ]
        assert [[each.result() for each in pair] for pair in asked] == [expected] * 3
    assert not workers() - before


def test_a_folder_is_served_on_demand_and_no_path_is(folder, tmp_path, monkeypatch):
    models = tmp_path / "models"
    shutil.copytree(folder / "talker", models / "talker")
    shutil.copytree(folder / "talker", models / "damaged")
    (models / "damaged" / "model.safetensors").write_bytes(b"cut")
    shutil.copytree(folder / "talker", tmp_path / "outside")
    monkeypatch.chdir(tmp_path)
    with serving_several(models_dir=models) as server:
        assert {name: card["loaded"] for name, card in listing(server).items()} == {"talker": False}
        assert server.chat().model == "talker"
        (models / "maker").mkdir()
        shutil.copy(GGUF, models / "maker" / "new.gguf")
        assert server.complete(model="maker/new").model == "maker/new"
        for path in (models / "talker", "outside", "../outside", "./talker", "models/talker", "~", "a\0"):
            assert (
                server.refusal("/v1/completions", 404, prompt="a", model=str(path)).code == "model_not_found"
            )
        error = server.refusal("/v1/completions", prompt="a", model="damaged")
        assert (error.code, "model.safetensors: truncated" in error.message) == ("model_load_failed", True)
        assert str(tmp_path) not in error.message
        assert {name: card["loaded"] for name, card in listing(server).items()} == {
            "maker/new.gguf": True,
            "talker": True,
        }


def test_a_listed_adapter_does_not_answer_for_its_base(folder, tmp_path):
    base = shutil.copytree(folder / "talker", tmp_path / "base")
    write_adapter(tmp_path / "tuned", base_model_name_or_path=str(base))
    with serving_several(tmp_path / "tuned", names=("mine",), models_dir=tmp_path) as server:
        assert list(listing(server)) == ["mine", "base"]
        mine, tuned, untuned = (
            server.complete(model=name, logprobs=1).choices[0].logprobs for name in ("mine", "tuned", "base")
        )
    assert mine == tuned != untuned


def test_the_hubs_cache_is_served_on_demand_and_nothing_is_downloaded(folder, tmp_path, monkeypatch):
    (tmp_path / "ggufs").mkdir()
    shutil.copy(GGUF, tmp_path / "ggufs" / "m-Q4_0.gguf")
    sources = {"a/talker": folder / "talker", "a/GGUF": tmp_path / "ggufs", "a/remote": folder / "other"}
    shutil.copytree(folder / "other", tmp_path / "a" / "remote")  # a path that looks like a hub name
    monkeypatch.chdir(tmp_path)
    with mock_hub(tmp_path / "cache") as hub, serving_several(on_demand=True) as server:
        assert server.client.models.list().data == []
        assert "no model yet" in server.refusal("/v1/completions", 404, prompt="a").message
        for repository, source in sources.items():
            hub.publish(repository, source)
        for name in ("a/talker", "a/GGUF"):
            download(parse_name(name))
        asked = []
        monkeypatch.setattr(hub, "answer", lambda *request: asked.append(request) or (404, {}, b""))
        for name in ("a/talker", "a/GGUF", "a/GGUF:Q4_0", "hf.co/a/GGUF:m-Q4_0.gguf"):
            assert server.complete(model=name).model == name
        assert "octavo pull" in server.refusal("/v1/completions", 404, prompt="a", model="a/remote").message
        assert "Q8_0" in server.refusal("/v1/completions", 404, prompt="a", model="a/GGUF:Q8_0").message
        assert list(listing(server)) == ["a/GGUF:m-Q4_0.gguf", "a/talker"]
        assert figures(server)["model_loads_total a/GGUF:m-Q4_0.gguf"] == 1
    assert not asked


def test_neither_the_list_nor_the_default_waits_for_every_model_to_be_read(folder, monkeypatch):
    may_read = threading.Event()
    read = on_demand.read_model

    def held(source, *arguments, **keywords):
        assert not source.endswith("reranker") or may_read.wait(60)
        return read(source, *arguments, **keywords)

    monkeypatch.setattr(on_demand, "read_model", held)
    monkeypatch.setattr(on_demand, "_PATIENCE_SECONDS", 0.01)
    with serving_several(models_dir=folder) as server:
        assert server.chat().model == "other"
        unread = [name for name, card in listing(server).items() if not card["tasks"]]
        assert unread == ["reranker", "talker"]
        may_read.set()
        eventually(lambda: all(card["tasks"] for card in listing(server).values()))
