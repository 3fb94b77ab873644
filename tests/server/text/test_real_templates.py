"""Real chat templates. Each writes the reply that Octavo must then allow and parse.

Set TEST_TEMPLATES to try another folder of them, such as llama.cpp's models/templates.
"""

import os
import random
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from octavo.server.errors import RequestError
from octavo.server.text.chat import Chat, Tool
from octavo.server.text.reply_formats.reply_form import Start
from tests.support.replies import Replies

FOLDER = Path(os.environ.get("TEST_TEMPLATES", Path(__file__).parents[4] / "shared/data/templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
pytestmark = pytest.mark.parametrize("name", NAMES)  # with no templates, the tests are skipped


def described(kind, **rest):
    return {"type": kind, "description": "A value.", **rest}


PARAMETERS = {
    "path": described("string"),
    "code": described("string"),
    "limit": described("integer"),
    "deep": described("boolean"),
    "tags": described("array", items={"type": "string"}),
}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["path"]}
TOOLS = [Tool("read", "Reads a file.", SCHEMA), Tool("read_all", "Reads files.", SCHEMA)]
CALLS = [
    ("read_all", {"code": "42", "deep": True, "limit": 7, "path": "é/a b.py", "tags": ["x", "y"]}),
    ("read", {"path": "b"}),
]
QUESTION = {"role": "user", "content": "What is there?"}


@cache
def load(name):
    replies = Replies((FOLDER / f"{name}.jinja").read_text())
    try:
        replies.prompt(Chat([QUESTION]))
    except RequestError:
        pytest.skip("this template is not for chat")
    return replies


def calling(calls, **fields):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    made = [{"id": f"abcdefgh{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": made, **fields}


HISTORY = [QUESTION, calling(CALLS[:1]), {"role": "tool", "tool_call_id": "abcdefgh0", "content": "A file."}]


def as_the_template_writes(replies, chat, message):
    """Returns what follows the chat's prompt when the template renders the message, if the two agree."""
    prompt = replies.prompt(chat)
    variables = chat.variables | {"add_generation_prompt": False}
    whole = replies.prompt(Chat([*chat.messages, message], chat.tools, variables=variables))
    form = replies.form(chat)
    reply = replies.until_end(whole.removeprefix(prompt))
    leaves_reasoning_open = form.start is Start.REASONING and form.format.reasoning.end.strip() not in reply
    return reply if whole.startswith(prompt) and not leaves_reasoning_open else None


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_the_templates_own_calls_are_allowed_and_parsed(name, tool_choice):
    replies = load(name)
    calls = CALLS if replies.chat_format._with_tools.parallel_calls else CALLS[:1]
    for thinks in (True, False):
        chat = Chat([QUESTION], TOOLS, tool_choice, variables={"enable_thinking": thinks})
        message = calling(calls, reasoning_content="Look first.") if thinks else calling(calls)
        if reply := as_the_template_writes(replies, chat, message):
            break
    else:  # this template's past turns differ from its prompt, so only its calls can be compared
        form = replies.form(chat)
        reply = form.format.reasoning.end * (form.start is Start.REASONING) + form.format.tools.write(calls)
    assert replies.refused_part(chat, reply) is None
    reasoning = "Look first." if "Look first." in reply else ""
    assert replies.parse_in_any_split(chat, reply.encode(), random.Random(0)) == (reasoning, "", calls)


def test_the_templates_own_answer_is_allowed_and_parsed(name):
    replies = load(name)
    message = {"role": "assistant", "content": "A file.", "reasoning_content": "Easy."}
    for tools in (TOOLS, []):
        chat = Chat([QUESTION], tools, variables={"enable_thinking": True})
        if (reply := as_the_template_writes(replies, chat, message)) is None:
            pytest.skip("this template's past turns differ from its prompt")
        assert not tools or replies.refused_part(chat, reply) is None
        reasoning, content, calls = replies.parse_in_any_split(chat, reply.encode(), random.Random(0))
        assert (reasoning, content.strip(), calls) == ("Easy." if "Easy." in reply else "", "A file.", [])


def test_any_forced_call_is_valid(name):
    replies = load(name)
    rng = random.Random(name)
    chat = Chat([QUESTION], TOOLS, "required")
    for _ in range(2):
        _, content, calls = replies.parse_in_any_split(chat, replies.random_reply(chat, rng), rng)
        assert calls
        assert not content
        for _, arguments in calls:
            jsonschema.validate(arguments, SCHEMA)


def test_no_message_is_lost_or_moved(name):
    replies = load(name)
    turns = [("system", "S1"), ("system", "S2"), ("assistant", "A0"), ("user", "U1"), ("user", "U2")]
    turns += [("assistant", "A1"), ("assistant", "A2"), ("system", "S3"), ("user", "U3")]
    messages = [{"role": role, "content": f"<{text}>"} for role, text in turns]
    messages += [calling([("read", {"path": "<C1>"}), ("read", {"path": "<C2>"})])]
    messages += [{"role": "tool", "content": f"<R{n + 1}>", "tool_call_id": f"abcdefgh{n}"} for n in range(2)]
    messages += [{"role": "user", "content": "<U4>"}, {"role": "system", "content": "<S4>"}]
    prompt = replies.prompt(Chat(messages, TOOLS))
    assert "Reads files." in prompt
    assert all(f"<{text}>" in prompt for text in ("S1", "S2", "C1", "C2"))
    places = [
        prompt.index(f"<{text}>")
        for text in ["A0", "U1", "U2", "A1", "A2", "S3", "U3", "C1", "R1", "R2", "U4", "S4"]
    ]
    assert places == sorted(places)


def test_a_template_that_can_do_it_all_gets_the_chat_as_it_is(name):
    """tests/golden/templates.py compares the same chat with transformers itself."""
    replies = load(name)
    can = replies.chat_format._with_tools
    if "fallback" in replies.chat_format.description or not (can.tools_variable and can.calls):
        pytest.skip("Octavo writes a part of this template's prompt")
    tools = [tool.for_template() for tool in TOOLS]
    expected = replies.template.render([can.shape.apply(message) for message in HISTORY], {"tools": tools})
    assert replies.prompt(Chat(HISTORY, TOOLS)) == expected
