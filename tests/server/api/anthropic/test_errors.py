"""Every failure on Anthropic's routes has Anthropic's shape, at whatever stage it comes."""

import anthropic
import pytest

from tests.support import servers
from tests.support.anthropic_client import body_of, client_of, error_of, refusal
from tests.support.servers import hosting

TOOL = {"name": "f", "input_schema": {"type": "object"}}


def one_turn(role, block):
    return {"messages": [{"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"n": 2}, "n must"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content must"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages has no content"),
        ({"system": [{"type": "image"}]}, "system[0].type"),
        (one_turn("user", {"type": "text"}), "messages[0].content[0].text is required"),
        (one_turn("user", {"type": "container_upload"}), "messages[0].content[0].type"),
        (one_turn("user", {"type": "tool_result"}), "messages[0].content[0].tool_use_id is required"),
        (one_turn("user", {"type": "tool_use", "id": "a", "name": "f"}), "in an assistant message"),
        (one_turn("assistant", {"type": "tool_result", "tool_use_id": "a"}), "in a user message"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"tools": [TOOL, TOOL]}, "Two tools are named f"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "with an input_schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "'g', which is not in tools"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
        (
            {"tools": [{"name": "f", "strict": True, "input_schema": {"not": {"required": ["a"]}}}]},
            "].input_schema",
        ),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens is required"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema is required"),
        ({"stop_sequences": [str(number) for number in range(65)]}, "stop_sequences: "),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"parallel_tool_calls": False}, "disable_parallel_tool_use"),
    ],
)
def test_a_bad_request_names_its_fault(thinker, fields, named):
    assert named in refusal(thinker, **fields, stream=True)


def test_refusals_before_the_route(tiny_runtime):
    key = {"x-api-key": "k"}
    with hosting(tiny_runtime, api_key=("k",), max_body_bytes=1000) as server:
        for method, path, headers, content, status, kind in [
            ("POST", "/v1/messages", {}, "{}", 401, "authentication_error"),
            ("POST", "/messages", {"x-api-key": "wrong"}, "{}", 401, "authentication_error"),
            ("GET", "/v1/models", {"anthropic-version": "2023-06-01"}, "", 401, "authentication_error"),
            ("POST", "/v1/messages", key | {"Origin": "https://example.com"}, "{}", 403, "permission_error"),
            ("POST", "/v1/messages", key, " " * 1001, 413, "invalid_request_error"),
            ("POST", "/v1/messages/count_tokens", key, "{", 400, "invalid_request_error"),
            ("GET", "/v1/messages", key, "", 405, "invalid_request_error"),
            ("POST", "/v1/messages/batches", key, "{}", 404, "not_found_error"),
            ("POST", "/v1/v1/messages", key, "{}", 404, "not_found_error"),
        ]:
            response = server.http.request(method, path, headers=headers, content=content)
            assert (response.status_code, error_of(response).type) == (status, kind), path
        headers = {"anthropic-version": "2023-06-01"}
        assert (
            servers.error_of(server.http.post("/v1/chat/completions", headers=headers)).code
            == "invalid_api_key"
        )


def test_an_unknown_model_is_not_found(server):
    with client_of(server) as client:
        with pytest.raises(anthropic.NotFoundError, match="--served-model-name") as raised:
            client.messages.create(model="another", messages=body_of()["messages"], max_tokens=1)
        assert raised.value.request_id == raised.value.response.headers["x-request-id"]
        with pytest.raises(anthropic.NotFoundError) as raised:
            client.models.retrieve("another")
        assert error_of(raised.value.response).type == "not_found_error"


def test_a_full_queue_is_a_rate_limit(tiny_runtime):
    with hosting(tiny_runtime) as server:
        server.service.open_requests += 1_000_000
        response = server.http.post("/v1/messages", json=body_of())
        assert (response.status_code, error_of(response).type) == (429, "rate_limit_error")
        assert response.headers["retry-after"]


def test_a_failure_in_mid_stream_is_an_error_event(thinker, monkeypatch):
    forward = thinker.backend.forward
    steps = iter(range(3))
    monkeypatch.setattr(thinker.backend, "forward", lambda chunks: [next(steps), forward(chunks)][1])
    thinker.backend.say("zzzzzzzz")
    pieces = []
    with (
        client_of(thinker) as client,
        pytest.raises(anthropic.APIStatusError) as raised,
        client.messages.stream(model=thinker.model, messages=body_of()["messages"], max_tokens=9) as stream,
    ):
        for piece in stream.text_stream:
            pieces.append(piece)
    assert pieces
    assert anthropic.types.ErrorResponse.model_validate(raised.value.body).error.type == "api_error"


def test_a_page_may_send_anthropics_headers(tiny_runtime):
    origin = {"Origin": "https://example.com"}
    names = "x-api-key, anthropic-version, anthropic-beta, anthropic-dangerous-direct-browser-access"
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": names}
    with hosting(tiny_runtime, api_key=("k",), allowed_origin=("https://example.com",)) as server:
        response = server.http.options("/v1/messages", headers=origin | preflight)
        assert (response.status_code, response.headers["access-control-allow-headers"]) == (200, names)
        response = server.http.post(
            "/v1/messages", headers=origin | {"x-api-key": "k"}, json=body_of(max_tokens=1)
        )
        assert response.status_code == 200
        assert "Request-Id" in response.headers["access-control-expose-headers"].split(", ")
