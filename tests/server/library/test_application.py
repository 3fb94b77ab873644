"""`create_app`, inside a user's own program."""

import socket
import threading
from contextlib import closing

import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.testclient import TestClient

from octavo import create_app
from tests.support import tiny
from tests.support.servers import eventually

BODY = {"prompt": "Once", "temperature": 0}


def test_mounted_under_a_prefix(tiny_llama, server):
    expected = server.complete("Once").choices[0].text  # first, since that may start a thread of its own
    before = set(threading.enumerate())
    program = FastAPI()
    program.get("/mine")(lambda: "mine")
    with (
        closing(create_app(tiny_llama, api_key="secret")) as app,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        program.mount("/llm", app)
        host = uvicorn.Server(uvicorn.Config(program, log_config=None))
        thread = threading.Thread(target=host.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(
                base_url=url, trust_env=False, timeout=60, headers={"Host": "example.com"}
            ) as http:
                paths = ["/mine", "/llm/health", "/llm/", "/llm/v1/models"]
                assert [http.get(path).status_code for path in paths] == [200, 200, 200, 401]
                assert http.get("/llm/v1/models", headers={"Authorization": "Bearer s"}).status_code == 401
                client = openai.OpenAI(base_url=f"{url}/llm/v1", api_key="secret", http_client=http)
                chunks = client.completions.create(model="tiny", stream=True, **BODY)
                assert "".join(chunk.choices[0].text for chunk in chunks) == expected
        finally:
            host.should_exit = True
            thread.join()
        assert not [each for each in set(threading.enumerate()) - before if each.name == "octavo-engine"]
    eventually(lambda: not [each for each in set(threading.enumerate()) - before if "octavo" in each.name])


def test_it_outlives_event_loops_and_lifespans(tiny_llama):
    with closing(create_app(tiny_llama, backend="numpy")) as app:
        replies = [TestClient(app).post("/v1/completions", json=BODY) for _ in range(2)]
        for _ in range(2):
            with TestClient(app) as client:
                replies.append(client.post("/v1/completions", json=BODY))
    assert len({reply.json()["choices"][0]["text"] for reply in replies}) == 1
    with pytest.raises(RuntimeError, match="closed"):
        TestClient(app).get("/health")


def test_the_end_of_the_loop_stops_a_mounted_engine_quietly(tiny_llama, caplog):
    program = FastAPI()
    with closing(create_app(tiny_llama, backend="numpy")) as app:
        program.mount("/llm", app)
        for _ in range(3):
            assert TestClient(program).post("/llm/v1/completions", json=BODY).status_code == 200
    assert not [record.message for record in caplog.records if record.name == "asyncio"]


def test_the_listeners_settings_are_refused():
    with pytest.raises(TypeError, match="'port'"):
        create_app(port=9000)


def test_several_models_and_a_folder_of_more(tiny_llama, tmp_path):
    embedder = tiny.write_model(tmp_path / "embedder", "bert")
    tiny.write_model(tmp_path / "later", "qwen3")
    with closing(create_app([embedder, tiny_llama], models_dir=tmp_path, backend="numpy")) as app:
        for _ in range(2):  # each request has an event loop of its own
            bodies = [BODY, BODY | {"model": "later"}]
            replies = [TestClient(app).post("/v1/completions", json=body).json() for body in bodies]
            assert [reply["model"] for reply in replies] == ["tiny", "later"]
        cards = TestClient(app).get("/v1/models").json()["data"]
    assert {card["id"]: card["loaded"] for card in cards} == {"embedder": True, "tiny": True, "later": True}
