"""Health, metrics, request ids and the log."""

import logging
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo.server.runtime.request_builder import RequestBuilder
from tests.support import tiny
from tests.support.servers import Turnstile, eventually, hosting, serving


def figures(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([s.name.removeprefix("octavo_"), *s.labels.values()]): s.value for s in samples}


def test_metrics_agree_with_usage(tiny_llama, monkeypatch):
    with serving(tiny_llama, backend="numpy", max_num_seqs=1) as server, ThreadPoolExecutor(2) as pool:
        with Turnstile(server.runtime, monkeypatch) as turnstile:
            asked = [pool.submit(server.complete, tiny.tokens(40), max_tokens=5) for _ in range(2)]
            eventually(lambda: server.service.open_requests == 2)
            turnstile.let_through(1)
            during = figures(server)
        usages = [each.result().usage for each in asked]
        server.http.get("/made-up")
        eventually(lambda: figures(server).get("requests_total /v1/completions 200") == 2)
        after = figures(server)
    assert [during[name] for name in ("requests_running", "requests_waiting", "kv_pages_used")] == [1, 1, 3]
    assert [after[name] for name in ("requests_running", "kv_pages_used", "kv_pages_cached")] == [0, 0, 2]
    assert after["prompt_tokens_total"] == sum(usage.prompt_tokens for usage in usages) == 80
    assert (
        after["prefix_hit_tokens_total"] == sum(u.prompt_tokens_details.cached_tokens for u in usages) == 32
    )
    assert after["generated_tokens_total"] == sum(usage.completion_tokens for usage in usages)
    assert after["time_to_first_token_seconds_count"] == 2
    assert after["requests_total other 404"] == 1


def test_metrics_and_stats_show_each_kind_of_cache(tmp_path):
    with serving(tiny.write_model(tmp_path, "qwen3_5"), backend="numpy") as server:
        server.complete(tiny.tokens(70), max_tokens=1)
        shown = figures(server)
        caches = server.http.get("/stats").json()["caches"]
    # There are four whole pages, and a state after each of the last two.
    assert {cache["kind"]: cache["cached"] for cache in caches} == {"full": 4, "recurrent": 2}
    for cache in caches:
        assert shown[f"cache_bytes {cache['kind']} cached"] == cache["cached"] * cache["slot_bytes"]
        assert shown[f"cache_bytes {cache['kind']} used"] == 0


def test_each_request_has_an_id_and_one_line_with_no_secret(tiny_runtime, caplog):
    caplog.set_level(logging.INFO, "octavo")
    key = {"Authorization": "Bearer secret-key"}
    body = {"prompt": "secret prompt", "max_tokens": 3}
    with hosting(tiny_runtime, api_key=("secret-key",)) as server:
        replies = [
            server.http.post(
                "/v1/completions?key=secret", json=body, headers=key | {"X-Request-Id": "mine-1"}
            ),
            server.http.post("/v1/completions", json=body | {"n": "secret"}, headers=key),
            server.http.get(
                "/a%0Astatus=200 b", headers={"Authorization": "Bearer secret", "X-Request-Id": "a b"}
            ),
        ]
        server.http.get("/health")
    lines = [record.fields for record in caplog.records if record.name == "octavo.requests"]
    assert [(line["id"], line["status"]) for line in lines] == [
        (r.headers["x-request-id"], r.status_code) for r in replies
    ]
    assert (lines[0]["id"], lines[0]["completion_tokens"]) == ("mine-1", 3)
    assert 0 < lines[0]["first_token_ms"] <= lines[0]["ms"]
    assert (lines[2]["id"][:4], lines[2]["path"]) == ("req_", "/a%0Astatus%3D200%20b")
    assert "secret" not in str(lines) + caplog.text


def test_an_unforeseen_error_is_a_500_with_an_id(server, monkeypatch):
    monkeypatch.setattr(RequestBuilder, "completion", None)
    with pytest.raises(openai.InternalServerError) as failure:
        server.complete()
    assert failure.value.request_id.startswith("req_")


def test_an_engine_that_hangs_is_unhealthy_until_it_goes_on(tiny_runtime, monkeypatch):
    with hosting(tiny_runtime, stall_seconds=1) as server, ThreadPoolExecutor(1) as pool:
        with Turnstile(tiny_runtime, monkeypatch):
            accepted = pool.submit(server.complete)
            eventually(lambda: server.http.get("/health").status_code == 503)
            assert "one step" in server.refusal("/v1/completions", 503, prompt="a", stream=True).message
        assert accepted.result().choices
        assert server.http.get("/health").status_code == 200


def test_an_engine_that_dies_is_unhealthy_and_tells_its_requests(tiny_llama):
    with serving(tiny_llama, backend="numpy") as server:
        server.runtime.engine.scheduler.schedule = None
        assert "has died" in server.refusal("/v1/completions", 503, prompt="a").message
        assert server.http.get("/health").status_code == 503
        assert figures(server)["engine_healthy"] == 0
