"""A live server on loopback, in this process so that a test can look at its engine."""

import json
import threading
import time
from contextlib import contextmanager

import httpx
import openai

from octavo.server.api.app import build_app
from octavo.server.api.listener import HttpServer
from octavo.server.api.sockets import listen, local_url
from octavo.server.settings import HttpSettings
from tests.support.engines import running


class Server:
    def __init__(self, url, runtime):
        self.url, self.runtime, self.model = url, runtime, runtime.model.name
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=self.http
        )

    def complete(self, prompt="Once upon a time", **fields):
        """Greedy unless told otherwise. The reply is checked strictly against OpenAI's types."""
        return self._create(self.client.completions, {"prompt": prompt, **fields})

    def chat(self, messages="Hello", **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._create(self.client.chat.completions, {"messages": messages, "max_tokens": 12, **fields})

    def refusal(self, route, status=400, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == status, response.text
        return error_of(response)

    def _create(self, resource, fields):
        named = {key: fields.pop(key) for key in ("prompt", "messages", "stream") if key in fields}
        reply = resource.create(model=self.model, **named, extra_body={"temperature": 0, **fields})
        return [strict(chunk) for chunk in reply] if named.get("stream") else strict(reply)


def strict(reply):
    """The client builds its objects without checking them."""
    sent = reply.to_dict(warnings=False)
    if sent.get("object") == "text_completion":  # the client's type is wrong for a stream's unfinished choice
        sent["choices"] = [
            choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in sent["choices"]
        ]
        for logprobs in (choice["logprobs"] for choice in sent["choices"] if choice["logprobs"]):
            for key in ("token_logprobs", "top_logprobs"):  # and for the null that starts an echo
                logprobs[key] = logprobs[key][1:] if logprobs[key][:1] == [None] else logprobs[key]
    type(reply).model_validate_json(json.dumps(sent), strict=True)
    return reply


def error_of(response):
    assert list(response.json()) == ["error"]
    error = response.json()["error"]
    assert list(error) == ["message", "type", "param", "code"]
    return openai.types.ErrorObject.model_validate(error)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextmanager
def hosting(runtime, **settings):
    with listen("127.0.0.1", 0) as listener:
        server = Server(local_url(listener), runtime)
        http = HttpSettings(**settings)
        uvicorn = HttpServer(build_app(runtime, http), http)
        thread = threading.Thread(target=uvicorn.run, args=([listener],))
        thread.start()
        try:
            with server.http:
                yield server
        finally:
            uvicorn.should_exit = True
            thread.join()


@contextmanager
def serving(model, **settings):
    with running(model, **settings) as runtime, hosting(runtime) as server:
        yield server
