"""What /v1/messages answers, streamed or not."""

import json

import anthropic
import pytest
from anthropic.types import ModelInfo
from pydantic import BaseModel

from tests.support.anthropic_client import (
    body_of,
    client_of,
    create,
    prompt_of,
    prompt_tokens,
    refusal,
)
from tests.support.servers import Turnstile, hosting

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NOTHING = {"type": "object", "additionalProperties": False}
TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "clock", "input_schema": NOTHING}]


def call(name, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def said(server, script, messages="Hello", **fields):
    server.backend.say(script)
    return create(server, messages, **fields)


def summary(message):
    parts = {
        "text": lambda b: b.text,
        "thinking": lambda b: [b.thinking],
        "tool_use": lambda b: (b.name, b.input),
    }
    return [parts[block.type](block) for block in message.content], message.stop_reason


def test_a_reply_equals_that_of_the_chat_route(server):
    sampling = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 3, "max_tokens": 12}
    chat = server.chat(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], **sampling
    )
    message = create(server, "Hi", system="Be brief.", **sampling)
    assert summary(message) == ([chat.choices[0].message.content], "max_tokens")
    assert (prompt_tokens(message.usage), message.usage.output_tokens) == (chat.usage.prompt_tokens, 12)


def test_cached_tokens_are_not_counted_as_input(server):
    body = body_of("A prompt of several pages. " * 8, max_tokens=0, cache_salt="usage", model=server.model)
    with client_of(server) as client:
        total = client.messages.count_tokens(model=server.model, messages=body["messages"]).input_tokens
    warming = server.http.post("/v1/messages", json=body).json()
    assert warming["content"] == []
    assert (warming["usage"]["input_tokens"], warming["usage"]["cache_read_input_tokens"]) == (total, 0)
    usage = create(server, **body | {"max_tokens": 1}).usage
    cached = (total - 1) // 16 * 16
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (total - cached, cached)


def test_reasoning_text_and_calls_are_blocks(thinker):
    script = f"<think>Both.</think>Asking.\n{call('weather', city='Łódź')}\n{call('clock')}"
    message = said(thinker, script, tools=TOOLS)
    assert summary(message) == (
        [["Both."], "Asking.", ("weather", {"city": "Łódź"}), ("clock", {})],
        "tool_use",
    )
    assert message.content[0].signature
    assert message.content[2].id != message.content[3].id
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


def test_an_empty_reply_has_no_blocks(thinker):
    assert summary(said(thinker, "")) == ([], "end_turn")


@pytest.mark.parametrize(
    ("script", "stops", "text", "match"),
    [
        ("one two three", ["three", "tw", "never"], "one ", "tw"),
        ("one two", ["two more"], "one two", None),
        ("one<|im_start|>two", ["two", "<|im_start|>"], "one", "<|im_start|>"),
    ],
)
def test_the_stop_sequence_that_matched_is_named(thinker, script, stops, text, match):
    message = said(thinker, script, stop_sequences=stops)
    assert summary(message) == ([text], "stop_sequence" if match else "end_turn")
    assert message.stop_sequence == match


@pytest.mark.parametrize(
    ("choice", "script", "expected"),
    [
        ({"type": "auto"}, "No need.", ["No need."]),
        ({"type": "auto", "disable_parallel_tool_use": True}, call("clock") * 2, [("clock", {})]),
        ({"type": "any"}, f"{call('clock')}\n{call('clock')}", [("clock", {})] * 2),
        ({"type": "any", "disable_parallel_tool_use": True}, call("clock") * 2, [("clock", {})]),
        ({"type": "tool", "name": "clock"}, call("weather", city="Oslo"), [("clock", {})]),
        ({"type": "none"}, "No tools.", ["No tools."]),
    ],
)
def test_each_tool_choice(thinker, choice, script, expected):
    assert summary(said(thinker, script, tools=TOOLS, tool_choice=choice))[0] == expected
    assert ("weather" in thinker.backend.prompt) == (choice["type"] != "none")


def test_any_forces_a_call(thinker):
    assert (
        said(
            thinker,
            "<think></think>No.",
            tools=TOOLS[1:],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
        ).stop_reason
        == "tool_use"
    )


def test_a_call_that_is_cut_off_keeps_its_whole_values_and_can_be_sent_back(thinker):
    tools = [{"name": "note", "input_schema": {"type": "object", "additionalProperties": True}}]
    message = said(thinker, call("note", a=1, b="long " * 50), tools=tools, max_tokens=80)
    assert summary(message) == ([("note", {"a": 1})], "max_tokens")
    reply = {"role": "assistant", "content": message.to_dict()["content"]}
    assert '{"a": 1}' in prompt_of(thinker, [{"role": "user", "content": "Hi"}, reply], tools=tools)


def test_a_budget_closes_the_reasoning(thinker):
    message = said(thinker, "<think>" + "z" * 50, thinking={"type": "enabled", "budget_tokens": 6})
    assert summary(message)[0] == [["z" * 5]]  # its marker counts too


def test_disabled_thinking_turns_the_templates_switch_off_whatever_the_effort(thinker):
    for fields in ({}, {"thinking": {"type": "adaptive"}}):
        assert prompt_of(thinker, **fields).endswith("assistant ")
    off = prompt_of(thinker, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert off.endswith("<think></think>")


def test_thinking_between_tools_comes_only_after_results(thinker):
    fields = {"thinking": {"type": "between_tools"}, "tools": TOOLS}
    assert summary(said(thinker, "<think>Hm.</think>", **fields))[0] == []
    history = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Noon"}]},
    ]
    assert summary(said(thinker, "<think>Hm.</think>", history, **fields))[0] == [["Hm."]]


def test_omitted_thinking_comes_back_through_its_signature(thinker):
    message = said(
        thinker, "<think>Où ça ?</think>Here.", thinking={"type": "adaptive", "display": "omitted"}
    )
    assert summary(message)[0] == [[""], "Here."]
    reply = {"role": "assistant", "content": message.to_dict()["content"]}
    turns = [{"role": "user", "content": "Hi"}, reply, {"role": "user", "content": "And?"}]
    assert "assistant Où ça ?Here." in prompt_of(thinker, turns)


def test_a_last_assistant_message_is_continued(thinker):
    turns = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One,"}]
    assert summary(said(thinker, " two", turns)) == ([" two"], "end_turn")
    assert thinker.backend.prompt.endswith("assistant One,")
    assert prompt_of(thinker, [turns[0], {"role": "assistant", "content": ""}]) == prompt_of(thinker, "Count")


def test_an_output_format_is_enforced(thinker):
    class Place(BaseModel):
        city: str

    thinker.backend.say('{"city": "Oslo"} and more')
    with client_of(thinker) as client:
        messages = [{"role": "user", "content": "Where?"}]
        reply = client.messages.parse(
            model=thinker.model, messages=messages, max_tokens=99, output_format=Place
        )
    assert reply.parsed_output == Place(city="Oslo")
    output_format = {"type": "json_schema", "schema": {"const": [1]}}
    assert json.loads(said(thinker, "<think></think>No", output_format=output_format).content[0].text) == [1]
    other = {"format": {"type": "json_schema", "schema": CITY}}
    assert "not both" in refusal(thinker, output_format=output_format, output_config=other)


def test_the_packages_tool_runner_finishes_a_loop(thinker):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Gives a city's weather."""
        thinker.backend.say("It rains.")
        return f"Rain in {city}"

    thinker.backend.say(call("weather", city="Oslo"))
    with client_of(thinker) as client:
        runner = client.beta.messages.tool_runner(
            model=thinker.model,
            max_tokens=200,
            tools=[weather],
            messages=body_of()["messages"],
            max_iterations=3,
            extra_body={"temperature": 0},
        )
        assert summary(runner.until_done()) == (["It rains."], "end_turn")
    assert "<|im_start|>tool Rain in Oslo<|im_end|>" in thinker.backend.prompt


def test_a_silent_stream_gets_ping_events(tiny_runtime, monkeypatch):
    with (
        hosting(tiny_runtime, keepalive_seconds=1) as server,
        Turnstile(tiny_runtime, monkeypatch),
        server.http.stream("POST", "/v1/messages", json=body_of(max_tokens=1, stream=True)) as response,
    ):
        lines = response.iter_lines()
        start, _, _, *ping = (next(lines) for _ in range(6))
        assert (start, ping) == ("event: message_start", ["event: ping", 'data: {"type":"ping"}', ""])


def test_models_are_listed_in_the_shape_of_whoever_asks(server):
    with client_of(server) as client:
        (listed,) = client.models.list()
        assert listed == client.models.retrieve(server.model)
        page = client.models.with_raw_response.list().json()
    info = ModelInfo.model_validate_json(json.dumps(page["data"][0]), strict=True)
    assert (info.id, info.max_input_tokens) == (server.model, server.runtime.request_builder.context)
    assert page["has_more"] is False
    assert "display_name" not in server.http.get("/v1/models").text
