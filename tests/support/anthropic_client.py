"""Talks to a server through the `anthropic` package, and checks its replies strictly against its types."""

import json
import re
from contextlib import contextmanager

import anthropic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

_EVENT = TypeAdapter(RawMessageStreamEvent)
_EVENT_ORDER = re.compile(
    "message_start (content_block_start (content_block_delta )*content_block_stop )*"
    "message_delta message_stop"
)
_DELTAS_BY_BLOCK = {
    "text": {"text_delta"},
    "thinking": {"thinking_delta", "signature_delta"},
    "tool_use": {"input_json_delta"},
}


@contextmanager
def client_of(server, **options):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"base_url": server.url, "api_key": "none", "max_retries": 0, "timeout": 120, **options}
    with anthropic.Anthropic(http_client=http, **options) as client:
        yield client


def body_of(messages="Hello", **fields):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return {"messages": messages, "max_tokens": 300, "temperature": 0, **fields}


def create(server, messages="Hello", **fields):
    """Returns a reply, and checks that the package builds the same message from a stream."""
    body = body_of(messages, **fields)
    response = server.http.post("/v1/messages", json=body)
    assert response.status_code == 200, response.text
    message = without_extras(Message.model_validate_json(response.text, strict=True))

    events = []
    with client_of(server) as client:
        named = {"model": server.model, "messages": body["messages"], "max_tokens": body["max_tokens"]}
        with client.messages.stream(**named, extra_body=body) as stream:
            streamed = stream.get_final_message()
    for name, data in events_of(server, body):
        assert name == data["type"]
        events.append(without_extras(_EVENT.validate_json(json.dumps(data), strict=True)))
    _check_order(events)
    assert _essence(streamed) == _essence(message)
    assert prompt_tokens(events[0].message.usage) == prompt_tokens(message.usage)
    return message


def events_of(server, body):
    """Returns the name and the data of each event of a stream."""
    text = server.http.post("/v1/messages", json=body | {"stream": True}).raise_for_status().text
    events = [re.fullmatch("event: (.*)\ndata: (.*)", each).groups() for each in text.split("\n\n")[:-1]]
    return [(name, json.loads(data)) for name, data in events]


def prompt_of(server, messages="Hello", **fields):
    """Returns the text of a request's prompt."""
    response = server.http.post("/v1/messages/render", json=body_of(messages, **fields))
    assert response.status_code == 200, response.text
    return server.runtime.model.tokenizer.to_bytes(response.json()["token_ids"]).decode()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_creation_input_tokens + (usage.cache_read_input_tokens or 0)


def error_of(response):
    return without_extras(ErrorResponse.model_validate_json(response.text, strict=True)).error


def refusal(server, messages="Hello", **fields):
    """Returns the message of a 400."""
    response = server.http.post("/v1/messages", json=body_of(messages, **fields))
    assert (response.status_code, error_of(response).type) == (400, "invalid_request_error"), response.text
    return error_of(response).message


def without_extras(value):
    """Checks that no field is unknown to the package's types, which would let a misspelt one pass."""
    if isinstance(value, BaseModel):
        assert not value.model_extra
        for _, item in value:
            without_extras(item)
    elif isinstance(value, list):
        for item in value:
            without_extras(item)
    return value


def _check_order(events):
    assert _EVENT_ORDER.fullmatch(" ".join(event.type for event in events))
    blocks = []
    for event in events[1:-2]:
        if event.type == "content_block_start":
            blocks.append(event.content_block.type)
        elif event.type == "content_block_delta":
            assert event.delta.type in _DELTAS_BY_BLOCK[blocks[-1]]
        assert event.index == len(blocks) - 1


def _essence(message):
    """What two replies to one request share. Their ids differ, and the second may find the first's prompt."""
    fields = {"type", "text", "thinking", "signature", "name", "input"}
    blocks = [block.model_dump(include=fields, warnings=False) for block in message.content]
    usage = message.usage
    counts = (prompt_tokens(usage), usage.output_tokens, usage.output_tokens_details)
    return blocks, message.model, message.stop_reason, message.stop_sequence, counts
