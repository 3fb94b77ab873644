"""What a running server sends: replies, events, errors, metrics and log lines."""

import json
import socket
from contextlib import ExitStack

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.released.running import mounted, output, serving
from tests.released.survey import probes
from tests.released.survey.shapes import shape

HEADERS = ("x-request-id", "www-authenticate", "retry-after", "access-control-allow-origin")
ENDINGS = ("data .error", "data [DONE]", "event error", "event response.failed")
ORIGIN = "https://example.com"


def survey(models, scratch):
    """Returns the facts by listing, and the server's OpenAPI document."""
    flags = ["--backend=numpy", "--served-model-name=tiny", "--max-body-bytes=100000", "--drain-seconds=0"]
    flags += [f"--kv-cache-dir={scratch / 'kv'}", f"--allowed-origin={ORIGIN}", "--kv-cache-tokens=32768"]
    flags += ["--max-num-seqs=4", "--max-waiting-requests=4"]
    variables = {"OCTAVO_API_KEY": "key", "OCTAVO_LOG_FORMAT": "json"}
    log = scratch / "log"
    with (
        serving(models / "llama.gguf", *flags, log=log, **variables) as (process, url),
        httpx.Client(
            base_url=url, headers={"Authorization": "Bearer key"}, trust_env=False, timeout=60
        ) as http,
    ):
        replies = {fact for reply in exchanges(http) for fact in described(reply)}
        openapi = http.get("/openapi.json").json()
        metrics = set(series(http.get("/metrics").text))
        # Random tokens may be parts of characters, and the gaps in a stream need two chunks with text.
        load = ["--input-tokens=2", "--output-tokens=40", "--rounds=1"]
        figures = json.loads(output("bench", url, "--json", *load, OCTAVO_CLIENT_API_KEY="key"))
        replies |= set(described(overloaded(http)))
        replies |= set(interrupted(http, process))
        commands = {f"serve exits with {process.wait(60)} after SIGTERM"}
    with mounted(models / "classifier.gguf") as client:
        replies |= set(described(client.post("/classify", json={"input": "a"})))
        client.app.close()
        replies |= set(described(client.get("/health")))
    commands |= {f"bench --json {line}" for line in shape(figures)}
    for entry in map(json.loads, log.read_text().splitlines()):
        if entry["message"] == "request":
            commands |= {f"serve --log-format json {line}" for line in shape(entry)}
    return {"replies": replies, "metrics": metrics, "commands": commands}, openapi


def exchanges(http):
    for route, bodies in probes.GENERATING.items():
        for body in bodies:
            for stream in (False, True):
                yield http.post(route, json=body | {"stream": stream}).raise_for_status()
    for route, body in probes.OTHERS:
        yield http.post(route, json=body).raise_for_status()
    for route, body in probes.REFUSED:
        yield http.post(route, json=body)
    for method, route in probes.READING:
        yield http.request(method, route)
    for headers in (
        {"Authorization": "Bearer wrong"},
        {"Host": "example.com"},
        {"Origin": "https://example.org"},
    ):
        yield http.get("/v1/models", headers=headers)
    yield http.options("/v1/completions", headers={"Origin": ORIGIN, "Access-Control-Request-Method": "POST"})


def overloaded(http):
    """Fills the queue with requests whose bodies have not come, and returns the reply to one more."""
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer key\r\n"
        b"Content-Length: 2\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n"
    )
    with ExitStack() as stack:
        waiting = [
            stack.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port), 60))
            for _ in range(9)
        ]
        admitted = []
        for connection in waiting:
            connection.sendall(head)
            if connection.recv(4096).startswith(b"HTTP/1.1 100"):
                admitted.append(connection)
        reply = http.post("/v1/completions", json={"prompt": "Hi"})
        for connection in admitted:  # each ends with a 400, which leaves the queue empty again
            connection.sendall(b"{}")
            connection.recv(4096)
    return reply


def interrupted(http, process):
    """Stops the server in the middle of a stream on each route, which brings out the error events."""
    with ExitStack() as stack:
        streams = {}
        for route, body in probes.ENDLESS.items():
            endless = body | {"stream": True, "max_tokens": 8000, "ignore_eos": True}
            streams[route] = stack.enter_context(http.stream("POST", route, json=endless)).iter_lines()
            next(streams[route])
        process.terminate()
        for route, lines in streams.items():
            # How many tokens came before the end is a matter of timing, and so is all that holds them.
            for fact in events(lines):
                if fact.startswith(ENDINGS) and ".output" not in fact and "every chunk" not in fact:
                    yield f"POST {route} interrupted {fact}"


def described(reply):
    exchange = f"{reply.request.method} {reply.request.url.path} {reply.status_code}"
    media_type = reply.headers.get("content-type", "").partition(";")[0]
    lines = [f"is {media_type}", *(f"has the header {name}" for name in HEADERS if name in reply.headers)]
    if media_type == "text/event-stream":
        lines += events(reply.iter_lines())
    elif media_type == "application/json" and reply.content:
        lines += shape(reply.json())
    return [f"{exchange} {line}" for line in lines]


def events(lines):
    payloads = {}
    name = "data"
    for line in lines:
        field, _, value = line.partition(": ")
        if field == "event":
            name = f"event {value}"
        elif value == "[DONE]":
            yield f"{name} [DONE]"
        elif field == "data":
            payloads.setdefault(name, []).append(set(shape(json.loads(value))))
            name = "data"
    for name, shapes in payloads.items():
        yield from (f"{name} {fact}" for fact in set.union(*shapes))
        # A client that reads a field of every chunk breaks if only one chunk lacks it.
        paths = [{fact.partition(": ")[0] for fact in facts if ": " in fact} for facts in shapes]
        if name == "data":
            yield from (
                f"data {path} is in every chunk" for path in set.intersection(*paths) if path.count(".") < 3
            )


def series(text):
    """Leaves out `process_*` and `*_created`, which are up to prometheus_client and the operating system."""
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("octavo_") and not sample.name.endswith("_created"):
                yield f"{sample.name} is of a {family.type}"
                for label, value in sample.labels.items():
                    yield f'{sample.name}{{{label}="{value}"}}'
