"""A live server on loopback, in this process so that a test can look at its engine."""

import json
import math
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import openai
import pytest

from octavo.server.api.app import build_app
from octavo.server.api.transport.listener import HttpServer
from octavo.server.api.transport.sockets import listen, local_url, tls_context
from octavo.server.runtime.registry import Registry
from octavo.server.settings import HttpSettings
from tests.support.engines import registry_of, running

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6")


class Server:
    def __init__(self, url, runtime, app):
        self.url = url
        self.runtime = runtime
        self.app = app
        self.model = runtime.model.name if runtime else ""
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=self.http
        )

    def complete(self, prompt="Once upon a time", **fields):
        """Asks for a completion, greedy by default, and checks the reply strictly against OpenAI's types."""
        return self._create(self.client.completions, {"prompt": prompt, **fields})

    def chat(self, messages="Hello", **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._create(self.client.chat.completions, {"messages": messages, "max_tokens": 12, **fields})

    def refusal(self, route, status=400, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == status, response.text
        return error_of(response)

    @property
    def service(self):
        eventually(lambda: hasattr(self.app.state, "service"))
        return self.app.state.service

    @property
    def async_engine(self):
        return self.service.registry.listed[0].async_engine

    def connect(self, sent):
        connection = socket.create_connection(("127.0.0.1", self.http.base_url.port), timeout=60)
        connection.sendall(sent)
        return connection

    def posting(self, body):
        """Returns a socket that has asked for a completion, and has read nothing."""
        text = json.dumps(body)
        return self.connect(HEAD + f"Content-Length: {len(text)}\r\n\r\n{text}".encode())

    def _create(self, resource, fields):
        named = {key: fields.pop(key) for key in ("prompt", "messages", "stream") if key in fields}
        reply = resource.create(model=self.model, **named, extra_body={"temperature": 0, **fields})
        return [strict(chunk) for chunk in reply] if named.get("stream") else strict(reply)


class Turnstile:
    """While it is entered, each step of the engine waits inside the back end until it is let through."""

    def __init__(self, runtime, monkeypatch):
        self.arrived = 0
        self._allowed = 0
        forward = runtime.engine.backend.forward

        def held(chunks):
            self.arrived += 1
            eventually(lambda: self.arrived <= self._allowed)
            return forward(chunks)

        monkeypatch.setattr(runtime.engine.backend, "forward", held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._allowed = math.inf

    def let_through(self, steps):
        """Lets this many steps run, and returns when the next one is waiting."""
        self._allowed += steps
        eventually(lambda: self.arrived > self._allowed)


def strict(reply):
    """Validates a reply against its OpenAI type, which the client builds without checking."""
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
    http = HttpSettings(**settings)
    with _hosting(Registry.of(runtime, http.served_model_name), http, runtime) as server:
        yield server


@contextmanager
def serving_several(*models, **keywords):
    """Takes the keywords of `registry_of`. It holds no runtime, so that the models can be unloaded."""
    with (
        registry_of(*models, **keywords) as registry,
        _hosting(registry, HttpSettings(drain_seconds=0), None) as server,
    ):
        yield server


@contextmanager
def _hosting(registry, http, runtime):
    with listen("127.0.0.1", 0) as listener:
        app = build_app(registry, http)
        tls = tls_context(http)
        server = Server(local_url(listener, tls=bool(tls)), runtime, app)
        http_server = HttpServer(app, http, tls)
        thread = threading.Thread(target=http_server.run, args=([listener],))
        thread.start()
        try:
            with server.http:
                yield server
        finally:
            http_server.should_exit = True
            thread.join()


@contextmanager
def serving(model, http=None, **settings):
    with running(model, **settings) as runtime, hosting(runtime, **http or {}) as server:
        yield server
