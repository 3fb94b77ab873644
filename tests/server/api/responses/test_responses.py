"""/v1/responses"""

import json
from typing import Literal

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.scripted import scripted
from tests.support.servers import strict

EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", "name": "now", "parameters": {"properties": {"zone": {"type": "string"}}}}]
CALL = '<tool_call>\n{"name": "now", "arguments": {"zone": "UTC"}}\n</tool_call>'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), "thinks") as server:
        server.backend.say(f"<think>Hm.</think>\n\nLooking.\n{CALL}\n{CALL}")
        yield server


def events_of(server, **body):
    events = []
    for block in server.http.post("/v1/responses", json=body | {"stream": True}).text.split("\n\n")[:-1]:
        name, data = block.removeprefix("event: ").split("\ndata: ")
        events.append(EVENT.validate_json(data, strict=True))
        assert (events[-1].type, events[-1].sequence_number) == (name, len(events) - 1)
    return events


def test_the_answer_is_that_of_chat(smollm):
    fields = {"model": smollm.model, "instructions": "Be brief.", "input": "Name a colour.", "temperature": 0}
    chat = smollm.chat(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}],
        max_tokens=200,
    )
    response = strict(smollm.client.responses.create(**fields))
    with smollm.client.responses.stream(**fields) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_text == "".join(pieces)
    assert response.output_text == "".join(pieces) == chat.choices[0].message.content
    assert (response.status, response.usage.total_tokens) == ("completed", chat.usage.total_tokens)


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]


def test_text_format(smollm):
    response = smollm.client.responses.parse(model=smollm.model, input="I won!", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


def test_each_item_opens_grows_and_closes(model):
    events = events_of(model, input="When?", tools=TOOLS, temperature=0, top_logprobs=1)
    names = [event.type.removeprefix("response.") for event in events]
    names = [name for name, previous in zip(names, ["", *names], strict=False) if name != previous]

    def item(*kinds):
        return ["output_item.added", *kinds, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    assert names == [
        "created",
        "in_progress",
        *text("reasoning_text"),
        *text("output_text"),
        *call,
        *call,
        "completed",
    ]
    thought, message, *calls = output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "Looking.")
    assert "".join(each.token for each in message.content[0].logprobs) == "Looking."
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("now", {"zone": "UTC"})] * 2


def test_the_output_is_accepted_back_as_one_turn(model):
    fields = {"model": model.model, "tools": TOOLS, "temperature": 0}
    output = strict(model.client.responses.create(input="When?", **fields)).output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Noon"} for call in output[2:]
    ]
    model.client.responses.create(input=[{"role": "user", "content": "When?"}, *output, *results], **fields)
    assert f"assistant Hm.Looking.{CALL}{CALL}<|im_end|><|im_start|>tool Noon" in model.backend.prompt


def test_a_named_function(model):
    choice = {"type": "function", "name": "now"}
    response = strict(
        model.client.responses.create(
            model=model.model, input="a", tools=TOOLS, tool_choice=choice, temperature=0
        )
    )
    assert [item.type for item in response.output] == ["reasoning", "function_call"]


def test_a_reply_that_is_cut_short_is_incomplete(model):
    last = events_of(model, input="When?", max_output_tokens=3, temperature=0)[-1]
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )


@pytest.mark.parametrize(
    ("fields", "param", "hint"),
    [
        ({"background": True}, "background", "not supported"),
        ({"tools": [{"type": "functoin"}]}, "tools[0].type", "function tools"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input[0].type", "message"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content",
            "text only",
        ),
        ({"input": None}, "input", "required"),
        ({"input": "a" * 300}, "input", "context length"),
    ],
)
def test_refused(server, fields, param, hint):
    error = server.refusal("/v1/responses", **{"input": "a", **fields})
    assert error.param == param
    assert hint in error.message
