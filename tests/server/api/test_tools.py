"""Tool calls: each syntax from a scripted model, and forced calls from a real one that knows no tools."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.scripted import HERMES_CALL, refuse_if, said, scripted, template

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "The weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time"}},
]
ARGUMENTS = r'{"city": "東京 \"}}\\ </tool_call> [TOOL_CALLS]"}'
CALLS = [("get", ARGUMENTS), ("get_time", "{}")]


def written(syntax, calls):
    objects = [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in calls]
    return {
        "llama3": "; ".join(objects).replace('"arguments"', '"parameters"'),
        "mistral": f"[TOOL_CALLS][{', '.join(objects)}]",
        "mistral-args": "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls),
    }.get(syntax, "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects))


@pytest.fixture(
    scope="module",
    params=[("plain", False), *((name, True) for name in ("hermes", "llama3", "mistral", "mistral-args"))],
    ids=lambda each: each[0],
)
def model(request, tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), *request.param) as server:
        server.syntax = request.param[0]
        yield server


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_parallel_calls(model, tool_choice):
    reply = said(model, written(model.syntax, CALLS), tools=TOOLS, tool_choice=tool_choice)
    assert reply == ("", "", CALLS, "tool_calls")
    assert "The weather" in model.backend.prompt


def test_text_before_a_call(model):
    script = "Let me look.\n" + written(model.syntax, CALLS[1:])
    expected = (
        ("", script, [], "stop")
        if model.syntax == "llama3"
        else ("", "Let me look.", CALLS[1:], "tool_calls")
    )
    assert said(model, script, tools=TOOLS) == expected


@pytest.mark.parametrize("text", ["", "a < b [TOOL] <tool_ ", '{"name": "Ada", "age": 3}\n', " {"])
def test_an_answer_with_no_call(model, text):
    assert said(model, text, tools=TOOLS) == ("", text, [], "stop")


def test_stray_markup_does_not_leak(model):
    marker = {"llama3": "<|python_tag|>", "mistral": "[TOOL_CALLS]", "mistral-args": "[ARGS]"}.get(
        model.syntax, "</tool_call>"
    )
    assert marker not in said(model, f"So {marker}", tools=TOOLS)[1]


def test_one_call_if_not_parallel(model):
    assert said(model, written(model.syntax, CALLS), tools=TOOLS, parallel_tool_calls=False)[2] == CALLS[:1]


@pytest.mark.parametrize("call", [("get_nothing", "{}"), ("get", '{"town": 5}'), ("get", '{"city": 5}')])
def test_a_call_that_has_begun_is_held_to_its_schema(model, call):
    script = "<|python_tag|>" * (model.syntax == "llama3") + written(model.syntax, [call])
    _, content, ((name, arguments),), reason = said(model, script, tools=TOOLS[:1])
    assert (content, name, reason) == ("", "get", "tool_calls")
    assert {key: type(value) for key, value in json.loads(arguments).items()} == {"city": str}


@pytest.mark.parametrize(
    "tool_choice",
    [TOOLS[1], {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}],
)
def test_a_named_tool_is_called_whatever_the_model_wants(model, tool_choice):
    assert said(model, "No.", tools=TOOLS, tool_choice=tool_choice) == ("", "", CALLS[1:], "tool_calls")


def test_none_never_calls(model):
    script = written(model.syntax, CALLS[1:])
    assert said(model, script, tools=TOOLS, tool_choice="none")[2] == []
    call = {"id": "a", "function": {"name": "get_time", "arguments": "{}"}}
    history = [{"role": "user", "content": "When?"}, {"role": "assistant", "tool_calls": [call]}]
    _, content, calls, _ = said(model, script, history, tools=TOOLS, tool_choice="none")
    assert not calls
    assert not [markup for markup in ("<tool_call>", "[TOOL_CALLS]", '"get_time"') if markup in content]


def test_space_and_reasoning_may_come_before_a_call(model):
    call = written(model.syntax, CALLS[1:])
    assert said(model, f"\n {call}", tools=TOOLS) == ("", "", CALLS[1:], "tool_calls")
    assert said(model, f"<think>Hm</think>\n\n{call}", tools=TOOLS) == ("Hm", "", CALLS[1:], "tool_calls")


def test_a_call_with_no_result_and_two_system_messages_suit_a_strict_template(tmp_path):
    misplaced = (
        "(m.tool_calls and messages[loop.index].role != 'tool') or (m.role == 'system' and not loop.first)"
    )
    with scripted(tmp_path, template(HERMES_CALL, check=refuse_if(misplaced))) as server:
        call = {"id": "a", "function": {"name": "get", "arguments": '{"ci'}}
        roles = [{"role": role, "content": role.upper()} for role in ("system", "developer", "user")]
        server.chat([*roles, {"role": "assistant", "tool_calls": [call]}, roles[2]], tools=TOOLS)
        assert "SYSTEM\n\nDEVELOPER" in server.backend.prompt


def test_tools_beside_a_schema(model):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    fields = {"tools": TOOLS, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert said(model, '{"name": "get"}', **fields) == ("", '{"name": "get"}', [], "stop")
    assert said(model, written(model.syntax, CALLS), **fields) == ("", "", CALLS, "tool_calls")


def test_stop_strings_do_not_cut_a_call(model):
    assert said(model, written(model.syntax, CALLS), tools=TOOLS, stop=["\n", "}"])[2] == CALLS


def test_whatever_came_out_is_accepted_back(model):
    script = written(model.syntax, CALLS)
    question = {"role": "user", "content": "Hello"}
    seen = set()
    for max_tokens in (*range(2, 60, 7), 300):
        _, content, calls, reason = said(
            model, script, tools=TOOLS, tool_choice="required", max_tokens=max_tokens
        )
        assert not content
        seen.add((len(calls), reason))
        message = model.chat(tools=TOOLS, tool_choice="required", max_tokens=max_tokens).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "Rain<|im_end|>"}
            for c in message.tool_calls or ()
        ]
        model.chat([question, message.model_dump(), *results], tools=TOOLS, max_tokens=1)
        assert model.backend.prompt.count("Rain") == len(calls)
    assert {(1, "length"), (2, "tool_calls")} <= seen
    assert ARGUMENTS in model.backend.prompt


def test_tools_reach_a_template_that_has_no_system_role(tmp_path):
    source = (
        "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' else m.content }}{% endfor %}"
    )
    with scripted(tmp_path, source) as server:
        assert said(server, written("hermes", CALLS), tools=TOOLS)[2] == CALLS
        assert "The weather" in server.backend.prompt


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "some"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "functoin"}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        (
            {"tools": [{"function": {"name": "a", "parameters": {"type": "array"}, "strict": True}}]},
            "tools[a].parameters",
        ),
        (
            {"tools": [{"function": {"name": "a", "parameters": {"not": CITY}, "strict": True}}]},
            "tools[a].parameters",
        ),
    ],
)
def test_refused(smollm, fields, param):
    assert (
        smollm.refusal("/v1/chat/completions", messages=[{"role": "user", "content": "a"}], **fields).param
        == param
    )


class Weather(BaseModel):
    city: Literal["Paris", "Oslo"]
    celsius: bool


def test_a_forced_call_is_valid_on_a_model_that_knows_no_tools(smollm):
    fields = {
        "model": smollm.model,
        "messages": [{"role": "user", "content": "How warm is it in Oslo?"}],
        "tools": [openai.pydantic_function_tool(Weather)],
        "tool_choice": {"type": "function", "function": {"name": "Weather"}},
        "seed": 1,
    }
    (choice,) = smollm.client.chat.completions.parse(**fields).choices
    with smollm.client.chat.completions.stream(**fields) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Weather)
    assert streamed.function.parsed_arguments == call.function.parsed_arguments
