"""Conversations that a strict template would refuse, or of which it would drop a part."""

import pytest

from octavo.server.text.chat import Chat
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
