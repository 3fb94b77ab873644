"""The kinds of tool that agents send, on /v1/responses and in chat.

The requests have the shapes that Codex 0.177.3 and openai-agents 0.30.0 send.
"""

import json
import logging
import random

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from octavo.server.protocol.openai.calls import CallTranslator
from octavo.server.protocol.toolbox import OfferedTool, Toolbox
from octavo.server.text.chat import Tool
from octavo.server.text.reply_formats.call_parser import ToolCallDelta
from tests.support.scripted import scripted
from tests.support.servers import strict

EVENT = TypeAdapter(ResponseStreamEvent)
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
FIND = {"type": "function", "name": "find", "description": "Finds.", "strict": False, "parameters": QUERY}
NOTES = {"type": "namespace", "name": "notes", "description": "My notes.", "tools": [FIND]}
MAIL = {"type": "namespace", "name": "mail", "description": "", "tools": [FIND]}
LARK = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": LARK}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": QUERY}
WEB = {"type": "web_search", "external_web_access": False}
TEXT = '+ "é" \\ 🙂\n'
USER = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), "thinks") as server:
        yield server


def call(name, **arguments):
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"


def respond(model, script, **fields):
    model.backend.say(script)
    body = {"input": "Go", "temperature": 0, "max_output_tokens": 300, **fields}
    return strict(model.client.responses.create(model=model.model, extra_body=body))


def streamed(model, script, **fields):
    model.backend.say(script)
    body = {"input": "Go", "temperature": 0, "stream": True, **fields}
    lines = model.http.post("/v1/responses", json=body).raise_for_status().text.split("\n")
    return [EVENT.validate_json(line[6:], strict=True) for line in lines if line.startswith("data: ")]


def prompt(model, route="/v1/responses", **body):
    tokens = model.http.post(f"{route}/render", json=body).raise_for_status().json()["token_ids"]
    return model.runtime.model.tokenizer.to_bytes(tokens).decode()


def test_equal_names_in_namespaces_are_told_apart(model):
    tools = [FIND | {"name": "mail__find"}, FIND, NOTES, MAIL]
    script = [call(name, query="a") for name in ("mail__find", "find", "notes__find", "mail__find_2")]
    response = respond(model, "\n".join(script), tools=tools)
    names = [(None, "mail__find"), (None, "find"), ("notes", "find"), ("mail", "find")]
    assert [(item.namespace, item.name) for item in response.output] == names
    assert [tool.to_dict() for tool in response.tools] == tools
    assert "My notes." in model.backend.prompt
    assert "".join(script) in prompt(model, tools=tools, previous_response_id=response.id)


def test_a_past_call_keeps_its_name_when_its_tool_has_gone(model):
    past = {"type": "function_call", "call_id": "c", "namespace": "notes", "name": "find", "arguments": "{}"}
    assert call("notes__find") in prompt(model, input=[USER, past])


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "find", "namespace": "mail"},
        {"type": "function", "name": "mail.find"},
        {"type": "allowed_tools", "mode": "required", "tools": [WEB, {"type": "namespace", "name": "mail"}]},
    ],
)
def test_a_tool_in_a_namespace_can_be_forced(model, choice):
    (item,) = respond(
        model, '<tool_call>\n{"name": "notes', tools=[NOTES, MAIL, WEB], tool_choice=choice
    ).output
    assert (item.namespace, item.name) == ("mail", "find")


def test_a_custom_tool_streams_free_text_and_takes_it_back(model):
    events = streamed(model, call("apply_patch", input=TEXT), tools=[PATCH])
    _, _, added, *deltas, done, closed, completed = events
    assert (added.item.type, added.item.name, added.item.input) == ("custom_tool_call", "apply_patch", "")
    assert {event.type for event in deltas} == {"response.custom_tool_call_input.delta"}
    assert len(deltas) > 1
    assert "".join(event.delta for event in deltas) == done.input == closed.item.input == TEXT
    assert completed.response.tools[0].to_dict() == PATCH
    assert "start: hunk+" in model.backend.prompt

    result = {"type": "custom_tool_call_output", "call_id": closed.item.call_id, "output": "Done"}
    text = prompt(model, tools=[PATCH], input=[USER, closed.item.to_dict(), result])
    assert f"{call('apply_patch', input=TEXT)}<|im_end|><|im_start|>tool Done" in text


def test_free_text_is_the_same_in_any_split():
    rng = random.Random(0)
    translator = CallTranslator(Toolbox([OfferedTool("custom", None, Tool("t"))]))
    for _ in range(300):
        text = "".join(rng.choices('a:u"\\/\n\x01é🙂}', k=rng.randrange(8)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        cuts = sorted(rng.choices(range(len(arguments)), k=12))
        pieces = [arguments[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        deltas = [ToolCallDelta(0, id="c", name="t"), *(ToolCallDelta(0, piece) for piece in pieces)]
        assert "".join(translator.translate(0, delta).text for delta in deltas) == text


def test_a_custom_tools_regex_is_enforced(model):
    tool = {
        "type": "custom",
        "name": "pick",
        "format": {"type": "grammar", "syntax": "regex", "definition": "ab|c"},
    }
    choice = {"type": "custom", "name": "pick"}
    (item,) = respond(model, call("pick", input="abc"), tools=[tool, FIND], tool_choice=choice).output
    assert item.input == "ab"


def test_hosted_tools_are_left_out_and_logged_once(model, caplog):
    hosted = [{"type": "file_search", "vector_store_ids": ["a"]}, {"type": "tool_search"}]
    with caplog.at_level(logging.INFO, "octavo"):
        for _ in range(2):
            assert prompt(model, input="Go", tools=[FIND, *hosted]) == prompt(model, input="Go", tools=[FIND])
    assert caplog.text.count("'file_search'") == 1
    assert respond(
        model, "Hi", tools=[WEB], text={"verbosity": "low"}, reasoning={"effort": "max"}
    ).output_text


def test_the_items_of_hosted_tools_do_not_split_a_turn(model):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
    answer = {"role": "assistant", "content": "Yes."}
    past = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}},
        {"type": "mcp_list_tools", "id": "m", "server_label": "a", "tools": [{"name": "a b"}]},
        {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot"}},
        {"type": "tool_search_call", "execution": "server", "arguments": {}},
        {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "gAAAA"},
    ]
    respond(model, "", input=[USER, thought, *past, answer, USER])
    assert "Go<|im_end|><|im_start|>assistant Hm.Yes.<|im_end|>" in model.backend.prompt


def test_two_answers_stay_two_turns(model):
    answers = [{"role": "assistant", "content": text} for text in "AB"]
    assert "assistant A<|im_end|><|im_start|>assistant B" in prompt(model, input=[USER, *answers])


def test_reasoning_comes_back_from_its_encrypted_content_alone(model):
    thought, answer = respond(model, "<think>Hé.</think>Yes.", include=["reasoning.encrypted_content"]).output
    bare = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    assert "assistant Hé.Yes." in prompt(model, input=[USER, bare, answer.to_dict()])


def test_media_in_a_result_become_notes(model):
    past = {"type": "function_call", "call_id": "c", "name": "view_image", "arguments": "{}"}
    parts = [{"type": "input_text", "text": "Seen:"}, IMAGE, {"type": "input_file", "file_id": "f"}]
    text = prompt(
        model, input=[USER, past, {"type": "function_call_output", "call_id": "c", "output": parts}]
    )
    assert "tool Seen:\n[An image was left out" in text
    assert "]\n[A file was left out" in text
    result = {
        "role": "tool",
        "tool_call_id": "c",
        "content": [{"type": "image_url", "image_url": {"url": "x"}}],
    }
    assert "tool [An image was left out" in prompt(model, "/v1/chat/completions", messages=[USER, result])


def test_tools_may_come_as_the_first_item(model):
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]}, NOTES]
    items = [{"type": "additional_tools", "role": "developer", "tools": tools}, USER]
    (item,) = respond(model, call("apply_patch", input="a"), input=items).output
    assert (item.type, item.namespace, item.name) == ("custom_tool_call", "functions", "apply_patch")
    assert prompt(model, input=items) == prompt(model, input=[USER], tools=tools)


def test_tools_that_come_later_leave_the_start_of_the_prompt_alone(model):
    search = streamed(model, call("tool_search", query="notes"), tools=[SEARCH])[-1].response
    first_prompt = model.backend.prompt
    (item,) = search.output
    assert (item.type, item.execution, item.arguments) == ("tool_search_call", "client", {"query": "notes"})
    found = {"type": "tool_search_output", "call_id": item.call_id, "execution": "client", "tools": [NOTES]}
    added = {"type": "additional_tools", "role": "developer", "tools": [MAIL]}
    script = call("notes__find", query="a") + call("mail__find", query="a")
    output = respond(
        model, script, tools=[SEARCH], previous_response_id=search.id, input=[found, added]
    ).output
    assert [item.namespace for item in output] == ["notes", "mail"]
    assert model.backend.prompt.startswith(first_prompt + call("tool_search", query="notes"))
    assert model.backend.prompt.count('"description": "Finds.') == 2


def test_a_turn_of_codex_extends_the_prompt_by_what_the_model_wrote(model):
    developer = [{"id": f"msg_{n}", **USER, "role": "developer"} for n in range(2)]
    fields = {
        "tools": [FIND, NOTES, PATCH, WEB],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"turn": "1"},
    }
    calls = call("notes__find", query="a") + call("apply_patch", input="b")
    output = streamed(model, f"<think>Hm.</think>So.{calls}", input=[*developer, USER], **fields)[
        -1
    ].response.output
    first_prompt = model.backend.prompt
    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"} for item in output[2:]
    ]
    items = [*developer, USER, *(item.to_dict() for item in output), *results]
    assert prompt(model, input=items, **fields).startswith(f"{first_prompt}Hm.So.{calls}<|im_end|>")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [FIND, WEB], "tool_choice": {"type": "web_search_preview"}}, "tool_choice", "hosted"),
        ({"tools": [WEB], "tool_choice": "required"}, "tool_choice", "hosted"),
        (
            {
                "tools": [FIND, WEB],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [WEB]},
            },
            "tool_choice",
            "hosted",
        ),
        (
            {"tools": [NOTES, MAIL], "tool_choice": {"type": "function", "name": "find"}},
            "tool_choice",
            "several",
        ),
        ({"tools": [NOTES, NOTES]}, "tools", "namespace notes"),
        ({"tools": [NOTES | {"tools": [NOTES]}]}, "tools[0].tools[0].type", "custom"),
        ({"tools": [NOTES | {"name": f"n{n}", "tools": [FIND, PATCH]} for n in range(257)]}, "tools", "512"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools[0].format.syntax", "required"),
        ({"input": [USER | {"content": [IMAGE]}]}, "input[0].content", "text only"),
    ],
)
def test_refused(model, fields, param, words):
    error = model.refusal("/v1/responses", **{"input": "a", **fields})
    assert error.param == param
    assert words in error.message


def test_chat_takes_the_same_kinds_of_tool(model):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: hunk+"}}
    tools = [{"type": "custom", "custom": {"name": "apply_patch", "format": grammar}}, NOTES, WEB]
    script = call("apply_patch", input=TEXT) + call("notes__find", query="a")
    model.backend.say(script)
    message = model.chat("Go", tools=tools, max_tokens=300).choices[0].message
    custom, function = (each.to_dict() for each in message.tool_calls)
    assert custom["custom"] == {"name": "apply_patch", "input": TEXT}
    assert function["function"] == {"name": "find", "namespace": "notes", "arguments": '{"query": "a"}'}
    assert script in prompt(model, "/v1/chat/completions", tools=tools, messages=[USER, message.to_dict()])

    body = {"messages": [USER], "tools": tools, "n": 2, "temperature": 0, "stream": True}
    lines = model.http.post("/v1/chat/completions", json=body).text.split("\n")
    texts = ["", ""]
    for (choice,) in (json.loads(line[6:])["choices"] for line in lines if line.startswith("data: {")):
        for piece in choice["delta"].get("tool_calls", ()):
            texts[choice["index"]] += piece.get("custom", {}).get("input", "")
    assert texts == [TEXT, TEXT]
