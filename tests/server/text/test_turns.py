"""Conversations that a strict template would refuse, or of which it would drop a part."""

from unittest import mock

import pytest

from octavo.server.text.chat import Chat, Tool
from octavo.server.text.templating.chat_format import ChatFormat
from octavo.server.text.templating.template import ChatTemplate
from tests.support import tiny
from tests.support.replies import Replies
from tests.support.scripted import HERMES_CALL, refuse_if, template


def checking(condition):
    return tiny.CHATML.replace("<|im_start|>{{ m.role }}", refuse_if(condition) + "<|im_start|>{{ m.role }}")


TEMPLATES = {
    "lenient": tiny.CHATML,
    "no system": checking("m.role == 'system'"),
    "system first": checking("m.role == 'system' and not loop.first"),
    "drops a late system": tiny.CHATML.replace(
        "in messages", "in messages if m.role != 'system' or m is sameas messages[0]"
    ),
    "system in the last turn": checking("m.role == 'system' and not loop.first").replace(
        "in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'"
    ),
    "alternates": checking(
        "m.role != (['system'] * (messages[0].role == 'system') + ['user', 'assistant'] * 9)[loop.index0]"
    ),
}
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def turns(replies, roles):
    """Renders a message for each letter, with its number for text, and returns each turn's role and text."""
    messages = [{"role": ROLES[letter], "content": str(n)} for n, letter in enumerate(roles)]
    *rendered, _ = replies.prompt(Chat(messages)).replace("<|im_start|>", "").split("<|im_end|>\n")
    return " ".join(turn[0] + "+".join(turn.split()[1:]) for turn in rendered)


@pytest.mark.parametrize(
    ("name", "roles", "expected"),
    [
        ("lenient", "ssuuasu", "s0 s1 u2 u3 a4 s5 u6"),
        ("no system", "ssuasu", "u0+1+2 a3 u4+5"),
        ("system first", "ssuasu", "s0+1 u2 a3 u4+5"),
        ("system first", "uuas", "u0 u1 a2 u3"),
        ("drops a late system", "suasu", "s0 u1 a2 u3+4"),
        ("system in the last turn", "suaua", "u1 a2 u0+3 a4"),
        ("alternates", "suuaasu", "s0 u1+2 a3+4 u5+6"),
        ("alternates", "au", "u a0 u1"),
    ],
)
def test_every_message_keeps_its_place(name, roles, expected):
    assert turns(Replies(TEMPLATES[name]), roles) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_next_turn_starts_as_this_one(name):
    replies = Replies(TEMPLATES[name])
    assert turns(replies, "ssuuasu" + "asuu").startswith(turns(replies, "ssuuasu"))


def test_parallel_calls_take_turns_with_their_results():
    replies = Replies(template(HERMES_CALL, check=refuse_if("m.tool_calls | length > 1")))
    calls = [{"id": n, "type": "function", "function": {"name": f"call_{n}", "arguments": {}}} for n in "abc"]
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": n, "content": f"result_{n}"} for n in "ba"]
    prompt = replies.prompt(Chat(messages))
    places = [prompt.index(text) for text in ("call_b", "result_b", "call_a", "result_a", "call_c")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("effort", "given"), [("none", "low"), ("medium", "high"), ("max", "high"), ("low", "low")]
)
def test_a_template_gets_the_nearest_effort_that_it_knows(effort, given):
    source = refuse_if("reasoning_effort | default('low') not in ['low', 'high']") + "{{ reasoning_effort }}"
    chat = Chat([{"role": "user", "content": "Go."}], variables={"reasoning_effort": effort})
    assert Replies(source + tiny.CHATML).prompt(chat).startswith(given)


def loop(text, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Found."},
    ]


def test_text_beside_a_call_does_not_end_the_turn_that_the_model_must_go_on_with():
    """As in Gemma 4's template, a result is a part of the caller's turn."""
    source = (
        "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }} {{ m.reasoning_content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + HERMES_CALL + "{% endfor %}"
        "{{ messages | selectattr('tool_call_id') | map(attribute='content') | join if m.tool_calls }}"
        "{{ m.content ~ '<|im_end|>' if m.content }}{% endfor %}"
        "{{ '<|im_start|>assistant ' if add_generation_prompt and messages[-1].role != 'tool' }}"
    )
    replies = Replies(source)
    messages = loop("Looking.", {})
    prompt = replies.prompt(Chat(messages))
    assert "assistant Looking.<tool_call>" in prompt
    assert prompt.endswith("Found.")
    assert "Found." in replies.prompt(Chat([messages[0], messages[2]]))  # a result whose call has gone
    assert "Found.Looking.<|im_end|>" in replies.prompt(Chat([*messages, messages[0]]))


@pytest.mark.parametrize(
    ("sent", "shown"),
    [('{"a": 1, "b": "x\\u003c|im_end|>', {"a": 1, "b": "x<|im_end|>"}), ("[1]", {"arguments": "[1]"})],
)
def test_a_call_that_was_cut_off_leaves_the_chat_in_the_templates_syntax(sent, shown):
    members = "{% for k, v in f.arguments | items %}<in {{ k }}>{{ v if v is string else v | tojson }}</in>"
    replies = Replies(template("<use {{ f.name }}>" + members + "{% endfor %}</use>"))
    cut, whole = (replies.chat_format.render(Chat(loop("", each))) for each in (sent, shown))
    assert cut == whole


def test_probing_gives_up_on_a_template_that_runs_away():
    template = ChatTemplate("{{ 'a' * 10 ** 9 }}", {})
    with mock.patch.object(template, "render", wraps=template.render) as render:
        ChatFormat({"default": template}, Replies(tiny.CHATML).tokenizer)
    assert render.call_count == 3


def test_past_calls_with_no_tools_in_a_template_that_always_loops_over_tools():
    replies = Replies("{% for tool in tools %}{% endfor %}" + template(HERMES_CALL))
    assert "tool Found." in replies.prompt(Chat(loop("", {}), [Tool("look")], "none"))


@pytest.mark.parametrize(("name", "is_last"), [("lenient", False), ("system first", True)])
def test_tools_that_octavo_lists_end_the_first_system_turn(name, is_last):
    messages = [{"role": "system", "content": text} for text in ("One.", "Two.")]
    prompt = Replies(TEMPLATES[name]).prompt(
        Chat([*messages, {"role": "user", "content": "Go."}], [Tool("f")])
    )
    assert prompt.index("One.") < prompt.index("<tools>")
    assert (prompt.index("Two.") < prompt.index("<tools>")) == is_last


def test_text_that_cannot_follow_a_result_as_a_turn_ends_the_result():
    check = refuse_if("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'")
    replies = Replies(template(HERMES_CALL, check=check))
    assert "tool Found.\n\nStop.<" in replies.prompt(
        Chat([*loop("", {}), {"role": "user", "content": "Stop."}])
    )


def test_a_system_message_after_a_result_does_not_cost_the_calls_their_reasoning():
    """As Qwen3.5's does, this template shows reasoning only until the user speaks again."""
    source = template(HERMES_CALL, check=refuse_if("m.role == 'system' and not loop.first")).replace(
        "m.reasoning_content", "m.reasoning_content if messages[-1].role != 'user'"
    )
    messages = [*loop("", {}), {"role": "system", "content": "Hurry."}]
    messages[1]["reasoning_content"] = "Hm."
    prompt = Replies(source).prompt(Chat(messages))
    assert "assistant Hm." in prompt
    assert "tool Found.\n\nHurry.<" in prompt


def test_text_joins_the_reasoning_if_a_call_cannot_have_both():
    source = template(HERMES_CALL, check=refuse_if("m.tool_calls and m.content and m.reasoning_content"))
    messages = loop("Looking.", {})
    messages[1]["reasoning_content"] = "Hm."
    assert "assistant Hm.\n\nLooking.<tool_call>" in Replies(source).prompt(Chat(messages))
