"""Structured output. A random model at a high temperature tries whatever the grammar leaves open."""

import asyncio
import datetime
import json
import re
import socket
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from tests.support import tiny
from tests.support.scripted import said, scripted


class Tree(BaseModel):
    zebra: Literal["東京", "Ünï", "🦙"]
    apple: Annotated[int, Field(ge=-3, le=40)] | None
    children: Annotated[list["Tree"], Field(max_length=1)]


class Empty(BaseModel):
    pass


class Cat(BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(BaseModel):
    kind: Literal["dog"]
    tag: Annotated[str, Field(pattern=r"^[A-Z]{2}\d$")]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    nothing: Empty
    pair: tuple[bool, Annotated[str, Field(min_length=1, max_length=3)]]
    photo: Annotated[Path, Field(json_schema_extra={"maxLength": 2})]


ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "format": {"type": ["integer", "null"], "minimum": -9007199254740991, "maximum": 2**63 - 1},
        "record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
        "again": {"anyOf": [{"$ref": "#"}, {"const": None}]},
    },
    "required": ["format", "record", "again"],
    "additionalProperties": False,
}
MERGED = {
    "allOf": [{"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab"],
    "maxProperties": 2,
}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema}}


def finished(server, **fields):
    """Some texts that ran to their end. Spaces are discouraged, to leave room in the context."""
    spaces = {str(tiny.tokenizer().token_to_id(piece)): -9 for piece in "ĠĊĉč"}
    choices = server.complete(
        "a", n=12, seed=1, temperature=3, max_tokens=250, logit_bias=spaces, **fields
    ).choices
    texts = [choice.text for choice in choices if choice.finish_reason == "stop"]
    assert len(texts) >= 6
    return texts


@pytest.mark.parametrize("schema", [Tree.model_json_schema(), Home.model_json_schema(), ZOD, MERGED])
def test_output_matches_the_schema_with_keys_in_order(server, schema):
    for text in finished(server, response_format=as_format(schema)):
        jsonschema.validate(json.loads(text), schema)
        properties = schema.get("properties") or schema.get("$defs", {}).get("Tree", {}).get(
            "properties", "ab"
        )
        assert list(json.loads(text)) == list(properties)


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r" ?\d{2}/[é-ë]+\.\w"}, r" ?[0-9]{2}/[é-ë]+\.[A-Za-z0-9_]"),
        ({"choice": ["yes", "yes, and", 'n"o\n', "<|im_end|>", "🦙"]}, r'yes|yes, and|n"o\n|<\|im_end\|>|🦙'),
        ({"grammar": 'start: "(" item ")"\nitem: "x" | start'}, r"\(+x\)+"),
        ({"json": '{"enum": [1, true]}'}, "1|true"),
    ],
)
def test_other_kinds_of_grammar(server, outputs, pattern):
    texts = finished(server, structured_outputs=outputs)
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert len(set(texts)) > 1


def test_json_object_allows_eight_spaces_in_a_row_and_no_more(tmp_path):
    with scripted(tmp_path) as server:
        for spaces in (8, 9):
            content = said(server, "{" + " " * spaces + '"a": 1}', response_format={"type": "json_object"})[1]
            assert isinstance(json.loads(content), dict)
            assert content.count(" ", 0, 10) == 8


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": as_format({"type": "thing"})},
        {"response_format": as_format({"type": "integer", "minimum": 3, "maximum": 1})},
        {"response_format": as_format({"type": "array", "uniqueItems": True})},
        {"response_format": as_format({"$ref": "#/$defs/absent"})},
        {"response_format": as_format({"$ref": "#"})},
        {"response_format": as_format({"enum": [{"id": 1234567890123456789}]})},
        {"structured_outputs": {"regex": r"[^\s\S]"}},
        {"structured_outputs": {"regex": "a" * 200_001}},
        {"stop_token_ids": [5], "structured_outputs": {"regex": "a"}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "yaml"}},
        {"structured_outputs": {"regex": "(a"}},
        {"structured_outputs": {"grammar": "start: absent"}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"structural_tag": "a"}},
        {"ignore_eos": True, "structured_outputs": {"regex": "a"}},
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_output(server, fields):
    assert server.refusal("/v1/completions", prompt="a", stream=True, **fields).param.startswith(
        next(iter(fields))
    )


def test_a_deep_grammar_does_not_overflow_the_stack(server):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(3000)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {"d3000": {"const": 1}}}
    assert server.complete(structured_outputs={"json": schema}, max_tokens=1).choices[0].text == "["


def test_a_remote_reference_is_never_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        assert (
            url
            in server.refusal("/v1/completions", prompt="a", response_format=as_format({"$ref": url})).message
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_parse_with_the_async_client_and_its_stream_helper(smollm):
    fields = {
        "model": smollm.model,
        "messages": [{"role": "user", "content": "A dog"}],
        "response_format": Dog,
        "seed": 1,
    }

    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{smollm.url}/v1", api_key="none") as client:
            async with client.chat.completions.stream(**fields) as stream:
                streamed = await stream.get_final_completion()
            return await client.chat.completions.parse(**fields), streamed

    whole, streamed = (reply.choices[0].message.parsed for reply in asyncio.run(ask()))
    assert isinstance(whole, Dog)
    assert whole == streamed


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), "hermes") as server:
        yield server


def as_tool(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


def called(server, arguments, schema):
    script = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    ((_, arguments),) = said(server, script, tools=as_tool(schema))[2]
    return arguments


@pytest.mark.parametrize(
    "string", [r"Montr\u00e9al \u00C9", r"\ud83e\udd99", r"a\/b \\/ \\\/ /", r"\" \b\f\n\r\t \u0000"]
)
def test_every_escape_of_json_is_allowed(model, string):
    text = f'{{"a": "{string}"}}'
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    assert said(model, text, response_format={"type": "json_object"})[1] == text
    assert said(model, text, response_format=as_format(schema))[1] == text
    assert called(model, text, schema) == text


def test_an_escaped_slash_is_json_only(model):
    assert said(model, r"\/", structured_outputs={"regex": r"\\u002f"})[1] == r"\u002f"


def test_an_object_that_lists_no_properties_is_open_unless_it_is_a_tools_arguments(model):
    empty = {"type": "object", "properties": {}}
    schema = {"type": "object", "properties": {"args": empty}}
    text = '{"args": {"q": "tea"}}'
    assert said(model, text, response_format=as_format(schema))[1] == text
    assert said(model, text, response_format=as_format(empty))[1] == text
    assert called(model, text, schema) == text
    assert called(model, text, empty) == "{}"


def test_a_schema_is_measured_as_it_was_sent(server):
    schema = {"properties": {f"k{n}": {"properties": {"a": {}}} for n in range(5500)}}
    schema = {"$defs": {"unused": schema}, "const": 1}
    assert 130_000 < len(json.dumps(schema, separators=(",", ":"))) < 200_000
    assert server.complete(response_format=as_format(schema)).choices[0].text == "1"
