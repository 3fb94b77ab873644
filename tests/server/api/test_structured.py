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
from pydantic import BaseModel, Field, TypeAdapter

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


def as_format(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema, **fields}}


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
        {"response_format": as_format({"type": "array", "uniqueItems": True}, strict=True)},
        {"response_format": as_format({"$ref": "#/$defs/absent"})},
        {"response_format": as_format({"$ref": "#"})},
        {"response_format": as_format({"pattern": "(a"})},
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


def as_tool(schema, **fields):
    return [{"type": "function", "function": {"name": "f", "parameters": schema, **fields}}]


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


@pytest.mark.parametrize(
    "constraint",
    [{"pattern": "^Montr.al/.$"}, {"enum": ["Montréal/🦙", "Montreal"]}, {"const": "Montréal/🦙"}],
)
def test_a_string_with_a_constraint_may_have_escapes(model, constraint):
    text = r'{"caf\u00e9": "Montr\u00E9al\/\ud83e\udd99", "b": "http:\/\/a.b\/?c\u003d1"}'
    schema = {"properties": {"café": constraint, "b": {"format": "uri"}}}
    assert said(model, text, response_format=as_format(schema))[1] == text
    assert called(model, text, schema) == text


def test_the_keys_of_a_dict_of_literals_are_enforced_in_any_order(model):
    schema = TypeAdapter(dict[Literal["a", "b"], int]).json_schema()
    text = '{"b": 1, "a": 2}'
    assert said(model, text, response_format=as_format(schema, strict=True))[1] == text
    other = said(model, '{"c": 1}', response_format=as_format(schema, strict=True))[1]
    assert json.loads(other).keys() <= {"a", "b"}


# Each has a keyword that no grammar enforces, a value that matches it, and one that only it rules out.
UNENFORCED = [
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
    ("not", {"type": "integer", "not": {"const": 1}}, 2, 1),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1),
    ("pattern", {"type": "string", "pattern": "^(?!no)[a-z]+$"}, "yes", "not"),
]


@pytest.mark.parametrize(("keyword", "part", "good", "bad"), UNENFORCED)
def test_what_a_grammar_leaves_out_is_validated_or_with_strict_refused(model, keyword, part, good, bad):
    schema = {"type": "object", "properties": {"a": part}}
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40, "temperature": 0}
    text = json.dumps({"a": good})
    assert said(model, text, response_format=as_format(schema))[1::2] == (text, "stop")

    text = json.dumps({"a": bad})
    assert called(model, text, schema) == text
    model.backend.say(text)
    error = model.refusal("/v1/chat/completions", response_format=as_format(schema), **body)
    assert error.code == "json_validate_failed"
    assert f"'$.a' fails {keyword}" in error.message
    with pytest.raises(openai.APIError, match=f"fails {keyword}"):
        for chunk in model.chat("Hello", response_format=as_format(schema), stream=True):
            assert chunk.choices[0].finish_reason is None

    for fields in (
        {"response_format": as_format(schema, strict=True)},
        {"tools": as_tool(schema, strict=True)},
    ):
        assert (
            f"{keyword} at '#/properties/a'"
            in model.refusal("/v1/chat/completions", **body, **fields).message
        )


def test_every_route_validates_and_reads_strict(model):
    schema = {"type": "array", "uniqueItems": True}
    model.backend.say("[1, 1]")
    text_format = {"type": "json_schema", "name": "thing", "schema": schema}
    for route, body in [
        ("/v1/completions", {"prompt": "a", "echo": True, "n": 2, "structured_outputs": {"json": schema}}),
        ("/v1/responses", {"input": "a", "text": {"format": text_format}}),
    ]:
        assert model.refusal(route, temperature=0, **body).code == "json_validate_failed"
    error = model.refusal("/v1/responses", input="a", text={"format": text_format | {"strict": True}})
    assert (error.param, error.code) == ("text.format.schema", None)
    cut = model.complete("a", max_tokens=2, response_format=as_format(schema)).choices[0]
    assert (cut.text, cut.finish_reason) == ("[1", "length")


def test_a_regex_that_backtracks_without_end_fails_only_its_request(model):
    schema = {"type": "string", "pattern": r"^(?=(a|a|aa)+\1b)"}
    model.backend.say(json.dumps("a" * 60))
    error = model.refusal(
        "/v1/completions", prompt="a", max_tokens=99, temperature=0, response_format=as_format(schema)
    )
    assert "to validate the reply" in error.message
    assert said(model, '"aab"', response_format=as_format(schema))[1] == '"aab"'


def test_a_tool_that_is_too_costly_for_llguidance_keeps_its_outline(model):
    costly = {"type": "string", "allOf": [{"pattern": "a.{40}$"}, {"pattern": "b.{40}$"}]}
    schema = {"properties": {"a": costly, "n": {"enum": [7]}}, "required": ["a", "n"]}
    arguments = json.loads(called(model, '{"a": "tea", "n": 8}', schema))
    assert (type(arguments["a"]), arguments["n"]) == (str, 7)
    body = {"messages": [{"role": "user", "content": "Hello"}], "tool_choice": "required"}
    assert (
        "grammar" in model.refusal("/v1/chat/completions", tools=as_tool(schema, strict=True), **body).message
    )
