"""The page's files, and the figures that it polls."""

import logging
import re
import tomllib
from collections import Counter
from hashlib import sha256
from pathlib import Path

import pytest

from octavo.model.plan.batch import PAGE_SIZE
from octavo.server.api.routes.page import PAGE_PATHS
from octavo.server.api.routes.stats import MAX_MAP_CELLS, slot_map
from octavo.server.scheduling.caches.pool import MemoryBudget, SlotPool
from tests.support import tiny
from tests.support.servers import Turnstile, error_of, eventually, hosting, serving

WEB = Path(__file__).parents[4] / "server" / "web"


def test_every_file_is_served_with_no_key_under_a_strict_policy(tiny_runtime):
    kinds = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
    kinds[".mjs"] = kinds[".js"]
    with hosting(tiny_runtime, api_key=("key",)) as server:
        for file in [*WEB.glob("[!.]*.*"), *WEB.glob("vendor/*.mjs")]:
            reply = server.http.get("/" if file.name == "index.html" else f"/web/{file.relative_to(WEB)}")
            assert reply.content == file.read_bytes()
            assert reply.headers["content-type"].startswith(kinds[file.suffix])
            assert reply.headers["x-content-type-options"] == "nosniff"
            policy = reply.headers["content-security-policy"].split("; ")
            assert {"default-src 'self'", "frame-ancestors 'none'"} <= set(policy)
            assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|localStorage", reply.text)
        for path in ("/stats", "/web/", "/web/absent.js", "/web/main.js/"):
            assert server.http.get(path).status_code == 401


def test_the_markdown_parser_is_the_recorded_release_and_is_packaged():
    parser = (WEB / "vendor" / "markdown-it.esm.min.mjs").read_bytes()
    record = (WEB / "vendor" / "README.md").read_text()
    assert sha256(parser).hexdigest() in record
    assert re.search(r"markdown-it [\d.]+", parser.decode())[0] in record

    root = WEB.parents[1]
    patterns = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    packaged = {file for pattern in patterns["octavo"] for file in root.glob(pattern)}
    assert {WEB / "vendor" / "LICENSE.markdown-it", *WEB.rglob("*")} <= packaged


def test_a_file_is_revalidated(server):
    first = server.http.get("/web/main.js")
    assert first.headers["cache-control"] == "no-cache"
    for tag in (first.headers["etag"], f'"other", W/{first.headers["etag"]}'):
        again = server.http.get("/web/main.js", headers={"If-None-Match": tag})
        assert (again.status_code, again.content) == (304, b"")
        assert server.http.get("/web/api.js", headers={"If-None-Match": tag}).status_code == 200
    assert server.http.head("/").status_code == 200


def test_no_other_file_is_served_and_none_is_listed(server):
    for path in ("/web/absent.js", "/web/..%2Fsettings.py", "/web/%2E%2E", "/web/vendor/README.md"):
        assert error_of(server.http.get(path)).code == "unknown_url"
    paths = server.app.openapi()["paths"]
    assert "/stats" in paths
    assert not {*PAGE_PATHS, "/web/{name}"} & set(paths)


def test_files_and_polls_are_logged_only_when_they_fail(tiny_runtime, caplog):
    caplog.set_level(logging.INFO, "octavo")
    with hosting(tiny_runtime) as server:
        server.http.get("/", headers={"If-None-Match": server.http.get("/").headers["etag"]})
        for path in ("/web/main.js", "/stats", "/web/absent.js"):
            server.http.get(path)
    lines = [record.fields for record in caplog.records if record.name == "octavo.requests"]
    assert [(line["path"], line["status"]) for line in lines] == [("/web/absent.js", 404)]


def test_stats_follow_pages_from_use_to_the_cache(tiny_llama, monkeypatch):
    with serving(tiny_llama, no_speculation=True) as server:

        def stats():
            return server.http.get("/stats").json()

        assert stats()["pages"]["map"] == ""
        body = {"prompt": [5] * (2 * PAGE_SIZE + 3), "n": 2, "max_tokens": 8, "ignore_eos": True}
        with Turnstile(server.runtime, monkeypatch) as turnstile:
            connection = server.posting(body)
            turnstile.let_through(4)
            busy = stats()
        with connection:
            eventually(lambda: stats()["requests"] == {"running": 0, "waiting": 0})
        server.complete(body["prompt"], max_tokens=1)
        idle = stats()
    assert (busy["requests"], busy["pages"]["map"]) == ({"running": 1, "waiting": 0}, "ssuu")
    assert (idle["pages"]["map"], idle["pages"]["free"]) == ("cc..", idle["pages"]["total"] - 2)
    assert idle["tokens"]["generated"] == 17
    assert idle["tokens"]["cached"] - busy["tokens"]["cached"] == 2 * PAGE_SIZE
    assert idle["clock"] > busy["clock"]


def test_the_map_is_bounded_and_hides_no_page_that_is_held():
    budget = MemoryBudget(300_000, discard=None)
    pool = SlotPool("full", 1, budget, None)
    for _ in range(20):
        pool.allocate()
    assert slot_map(pool, budget)["map"] == "u" * 20

    large = [pool.allocate() for _ in range(200_000)]
    pool.allocate()
    for slot in large:
        pool.release(slot)
    mapped = slot_map(pool, budget)
    assert Counter(mapped["map"]) == {"u": 2, ".": MAX_MAP_CELLS - 2}
    assert [mapped[state] for state in ("used", "shared", "cached", "free")] == [21, 0, 0, 300_000 - 21]


@pytest.mark.parametrize(
    ("case", "tasks"),
    [("llama", ["chat", "completion"]), ("bert", ["embed"]), ("bert-classifier", ["classify"])],
)
def test_stats_describe_the_model(tmp_path, case, tasks):
    tiny.write_json(tiny.write_model(tmp_path, case) / "generation_config.json", {"top_p": 0.5})
    with serving(tmp_path, backend="numpy") as server:
        model = server.http.get("/stats").json()["model"]
        (listed,) = server.client.models.list().data
        assert model == {
            "id": listed.id,
            "tasks": tasks,
            "vision": False,
            "backend": server.runtime.engine.backend.description,
            "weight_type": listed.weight_type,
            "context": listed.max_model_len,
            "defaults": {"top_p": 0.5},
        }
