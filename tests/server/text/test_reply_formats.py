"""Reply formats of every kind, in templates whose markers no real model has."""

import random
import re
from typing import get_args, get_type_hints

import jsonschema
import pytest

from octavo.server.settings import ModelSettings
from octavo.server.text.chat import Chat, Tool
from octavo.server.text.reply_formats.known import KNOWN_FORMATS
from octavo.server.text.reply_formats.parser import ReplyParser
from tests.support import tiny
from tests.support.replies import Replies

EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}"
BARE = "{{ value if value is string else value | tojson }}"
DELIMITED = (
    "{% macro show(v) %}{% if v is string %}«{{ v }}»{% elif v is mapping %}{ "
    "{%- for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# Each kind's Jinja for a call to `f`, and for what stands before, between and after the calls.
CALLS = {
    "JSON": ("<|do|>{{ f.name }} #{{ loop.index }} {{ f.arguments | tojson }}<|od|>", "", "\n", ""),
    "tagged parameters": (
        "<use {{ f.name }}>\n" + EACH_ARGUMENT + "<in {{ key }}>\n" + BARE + "\n</in>\n{% endfor %}</use>",
        "<|tools|>",
        "",
        "<|/tools|>",
    ),
    "Python calls": (
        "{{ f.name }}("
        + EACH_ARGUMENT
        + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})",
        "<|py|>",
        "; ",
        "<|yp|>",
    ),
    "delimited parameters": (
        "<|run|>{{ f.name }}{ {%- for key, value in f.arguments.items() %}"
        "{{ key }}:{{ show(value) }}{{ ',' if not loop.last }}{% endfor %}}<|ran|>",
        "",
        "",
        "",
    ),
}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "count": {"type": "integer", "minimum": 1},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "unit": {"enum": ["cm", "in"]},
        "edits": {
            "type": "array",
            "items": {"type": "object", "properties": {"old": {"type": "string"}, "new": {"type": "string"}}},
        },
    },
    "required": ["text"],
}
TOOLS = [Tool("edit", "Edits.", SCHEMA), Tool("edit_all"), Tool("search")]
ARGUMENTS = {
    "edits": [{"new": "True", "old": 'a "b"\n\\c'}],
    "unit": "in",
    "flag": False,
    "ratio": -1.5e-07,
    "count": 12,
    "maybe": None,
    "text": "007\n  東京 <b>{x}</b> 'y' \\n \n",
}
QUESTION = {"role": "user", "content": "Go."}
each_kind = pytest.mark.parametrize("kind", CALLS)
each_style = pytest.mark.parametrize("channels", [False, True])


def template(kind, channels):
    """With `channels`, each part of a reply is a message of its own, as in Harmony."""
    call, before, between, after = CALLS[kind]
    calls = (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + "{{ BETWEEN if not loop.last }}{% endfor %}"
    )
    calls = "{% if m.tool_calls %}" + before + calls.replace("BETWEEN", repr(between)) + after + "{% endif %}"
    if channels:
        thought = "{% if m.thinking %} muses<|:|>{{ m.thinking }}<|next|>{% endif %}"
        text = "{% if m.content %} says<|:|>{{ m.content }}{{ '<|next|>' if m.tool_calls }}{% endif %}"
    else:
        thought = "{% if m.reasoning_content %}<|hm|>\n{{ m.reasoning_content }}\n<|aha|>\n{% endif %}"
        text = "{{ m.content }}"
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}" + ("" if channels else "{{ '\\n' }}")
    turns += thought + text + calls + "<|im_end|>{% endfor %}"
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant" + ("" if channels else "{{ '\\n' }}")
    return DELIMITED + "{{ tools | tojson if tools }}" + turns + prompt + "{% endif %}"


def written(replies, chat, **message):
    """Has the template itself write the reply to a chat."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in message.pop("calls", ())]
    message |= {"role": "assistant", "tool_calls": [{"id": "a", "function": each} for each in functions]}
    message["thinking"] = message["reasoning_content"]
    variables = {"tools": [tool.for_template() for tool in chat.tools], "add_generation_prompt": False}
    whole = replies.template.render([*chat.messages, message], variables)
    return replies.until_end(whole.removeprefix(replies.prompt(chat)))


@each_kind
@each_style
@pytest.mark.parametrize("reasoning", ["", "Let me see."])
@pytest.mark.parametrize("content", ["", "One moment."])
def test_a_format_that_nobody_has_seen(kind, channels, reasoning, content):
    replies = Replies(template(kind, channels))
    assert replies.chat_format.description.startswith(kind)
    chat = Chat([QUESTION], TOOLS)
    for calls in ([("edit", ARGUMENTS), ("edit_all", {}), ("search", {})], [])[: 2 if content else 1]:
        reply = written(replies, chat, reasoning_content=reasoning, content=content, calls=calls)
        assert replies.refused_part(chat, reply) is None
        assert replies.parse_in_any_split(chat, reply.encode(), random.Random(0)) == (
            reasoning,
            content,
            calls,
        )


@each_kind
@each_style
def test_whatever_the_grammar_allows_is_a_valid_call_in_any_split(kind, channels):
    replies = Replies(template(kind, channels))
    rng = random.Random(kind)
    chat = Chat([QUESTION], TOOLS[:1], "required", parallel=False)
    for _ in range(4):
        _, _, ((name, arguments),) = replies.parse_in_any_split(chat, replies.random_reply(chat, rng), rng)
        assert name == "edit"
        jsonschema.validate(arguments, SCHEMA)


@each_kind
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"text": "a", "count": 0},
        {"text": "a", "unit": "m"},
        {"text": "a", "flag": 1},
        {"text": "a", "z": 1},
    ],
    ids=str,
)
def test_arguments_that_break_the_schema_are_ruled_out(kind, arguments):
    replies = Replies(template(kind, False))
    chat = Chat([QUESTION], TOOLS)
    reply = written(replies, chat, reasoning_content="", content="", calls=[("edit", arguments)])
    assert replies.refused_part(chat, reply) is not None


@each_kind
def test_only_a_strict_tool_keeps_its_arguments_in_order(kind):
    replies = Replies(template(kind, False))
    chat = Chat([QUESTION], [Tool("edit", "Edits.", SCHEMA, strict=True)])
    for arguments, is_allowed in (({"text": "a", "count": 1}, True), ({"count": 1, "text": "a"}, False)):
        reply = written(replies, chat, reasoning_content="", content="", calls=[("edit", arguments)])
        assert (replies.refused_part(chat, reply) is None) == is_allowed


def test_an_argument_comes_only_once():
    replies = Replies(template("Python calls", False))
    refused = replies.refused_part(Chat([QUESTION], TOOLS), "<|py|>edit(text='a', text='b')<|yp|>")
    assert refused == " text='b')<|yp|>"


def test_pythons_own_literals():
    replies = Replies(template("Python calls", False))
    chat = Chat([QUESTION], TOOLS)
    reply = r"""<|py|>edit(flag=True, maybe=None, text='it\'s "\x41"', edits=[{'old': ''}])<|yp|>"""
    expected = {"flag": True, "maybe": None, "text": 'it\'s "A"', "edits": [{"old": ""}]}
    assert replies.refused_part(chat, reply) is None
    assert replies.parse_in_any_split(chat, reply.encode(), random.Random(0))[2] == [("edit", expected)]


@pytest.mark.parametrize(
    ("text", "value"),
    [("null", None), ("7", "7"), ("nullable", "nullable"), ("null " * 20, "null " * 20), ("", "")],
)
def test_a_bare_value_takes_its_type_from_the_schema(text, value):
    replies = Replies(template("tagged parameters", False))
    chat = Chat([QUESTION], TOOLS)
    reply = f"<|tools|><use edit>\n<in text>\n{text}</in>\n<in maybe>\n{text}\n</in>\n</use><|/tools|>"
    assert replies.refused_part(chat, reply) is None
    _, _, ((_, arguments),) = replies.parse_in_any_split(chat, reply.encode(), random.Random(0))
    assert arguments == {"text": text, "maybe": value}


def test_harmony_as_its_models_write_it():
    """The template puts the recipient before the channel, and knows of no preamble."""
    replies = Replies(
        tiny.CHATML + "{# <|channel|><|message|><|start|><|constrain|><|end|><|call|><|return|> #}", "harmony"
    )
    chat = Chat([QUESTION], TOOLS)
    reply = "<|end|><|start|>assistant".join(
        [
            "<|channel|>analysis<|message|>Hm.",
            "<|channel|>commentary<|message|>Looking.",
            '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"text": "a"}',
        ]
    )
    assert replies.refused_part(chat, reply) is None
    parsed = replies.parse_in_any_split(chat, reply.encode(), random.Random(0))
    assert parsed == ("Hm.", "Looking.", [("edit", {"text": "a"})])


@pytest.mark.parametrize("name", KNOWN_FORMATS)
def test_a_named_format_overrides_the_template(name):
    replies = Replies(tiny.CHATML, name)
    assert replies.chat_format.description.startswith(f"{name} (")
    chat = Chat([QUESTION], TOOLS)
    calls = [("edit", ARGUMENTS), ("search", {})]
    reply = replies.chat_format.reply_format.tools.write(calls)
    assert replies.refused_part(chat, reply) is None
    assert replies.parse(chat, [reply.encode()]) == ("", "", calls)


def test_the_flag_offers_every_known_format():
    assert set(get_args(get_type_hints(ModelSettings)["reply_format"])) == {"auto", *KNOWN_FORMATS}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (tiny.CHATML, "the template has no tools"),
        (
            template("JSON", False).replace("f.arguments | tojson", "f.arguments.values() | join"),
            "cannot read",
        ),
    ],
)
def test_a_fallback_is_never_silent(source, cause):
    replies = Replies(source)
    assert "fallback" in replies.chat_format.description
    assert cause in replies.chat_format.description
    assert "<tool_call>" in replies.prompt(Chat([QUESTION], TOOLS))


def test_a_template_that_drops_calls_gets_them_as_text_in_its_own_syntax():
    replies = Replies(
        "{{ 'List of tools: ' ~ tools | tojson if tools }}{# <|tool_call_start|> #}" + tiny.CHATML
    )
    call = {"id": "a", "type": "function", "function": {"name": "edit", "arguments": {"text": "<|im_end|>"}}}
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    chat = Chat([*messages, {"role": "tool", "tool_call_id": "a", "content": "Done."}], TOOLS)
    turns = replies.prompt(chat).split("<|im_start|>")
    assert turns[0].startswith("List of tools")
    assert turns[2] == 'assistant\n<|tool_call_start|>[edit(text="<|im_end|>")]<|tool_call_end|><|im_end|>\n'
    tokens = replies.tokenizer.encode_escaped(replies.chat_format.render(chat))
    assert tokens.count(replies.tokenizer.added_token_id("<|im_end|>")) == 3


def test_a_reply_that_is_cut_inside_a_marker_leaks_no_tag():
    replies = Replies(tiny.CHATML, "harmony")
    reply = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    for ending in ("final<|message|>Hi.", "commentary to=functions.search<|message|>"):
        tokens = re.findall(r"<\|\w+\|>|.", reply + ending)
        for cut in range(len(tokens)):
            parser = ReplyParser(replies.form(Chat([QUESTION], TOOLS)))
            parsed = parser.push("".join(tokens[:cut]).encode(), final=True)
            assert "Hm.".startswith(parsed.reasoning)
            assert b"Hi.".startswith(parsed.content)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m | tojson }}\n{% endfor %}",
        '{% for m in messages %}{{ m.role }}: "{{ m.content }}"{% endfor %}'
        "{{ 'assistant:' if add_generation_prompt }}",
        tiny.CHATML.replace(
            "{{ m.content }}", "{{ m.reasoning_content ~ ' -- ' if m.reasoning_content }}{{ m.content }}"
        ),
        template("JSON", False).replace("#{{ loop.index }}", """{{ '{"a":' * 20000 }}"""),
    ],
    ids=["JSON lines", "quotes", "reasoning with no start", "bottomless JSON"],
)
def test_an_odd_template_costs_an_ordinary_reply_no_text(source):
    reply = '"Yes", she said.'
    assert Replies(source).parse(Chat([QUESTION]), [reply.encode()]) == ("", reply, [])


@pytest.mark.parametrize("name", ["gemma4", "lfm2", "qwen3-coder"])
def test_a_key_may_contain_what_ends_a_key(name):
    replies = Replies(tiny.CHATML, name)
    arguments = dict.fromkeys(["og", "og:title", "a=b", "c>\nd"], "x")
    tool = Tool("f", "", {"type": "object", "properties": {key: {"type": "string"} for key in arguments}})
    reply = replies.chat_format.reply_format.tools.write([("f", arguments)]).encode()
    assert replies.parse_in_any_split(Chat([QUESTION], [tool]), reply, random.Random(0))[2] == [
        ("f", arguments)
    ]


@pytest.mark.parametrize(("value", "is_streamed"), [("word " * 30, True), (["word"] * 30, False)])
def test_a_long_value_of_any_type_is_streamed_once_it_can_only_be_a_string(value, is_streamed):
    replies = Replies(tiny.CHATML, "glm")
    chat = Chat([QUESTION], [Tool("f", "", {"type": "object", "properties": {"a": {}}})])
    reply = replies.chat_format.reply_format.tools.write([("f", {"a": value})]).encode()
    so_far = ReplyParser(replies.form(chat)).push(reply[:130]).calls
    assert ("word" in so_far[-1].arguments) == is_streamed
    assert replies.parse_in_any_split(chat, reply, random.Random(0))[2] == [("f", {"a": value})]


def test_a_syntax_whose_own_calls_do_not_read_back_is_not_used():
    source = template("tagged parameters", False).replace("value | tojson", "value | string | upper")
    assert "cannot read" in Replies(source).chat_format.description


def test_content_cannot_have_a_marker_from_inside_a_call():
    replies = Replies(template("JSON", False))
    assert replies.refused_part(Chat([QUESTION], TOOLS), "So <|od|> then") == "<|od|> then"


def test_a_name_with_no_marker_after_it_is_not_taken_for_a_shorter_one():
    replies = Replies(tiny.CHATML, "glm")
    parsed = replies.parse_in_any_split(
        Chat([QUESTION], TOOLS), b"<tool_call>edit_all</tool_call>", random.Random(0)
    )
    assert parsed == ("", "", [("edit_all", {})])
