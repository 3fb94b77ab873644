"""Where a message's images come in its prompt, whichever way the template takes them."""

from pathlib import Path

import pytest

from octavo.server.text.chat import Chat, ImagePart
from octavo.server.text.templating.chat_format import ChatFormat
from tests.support.replies import Replies
from tests.support.scripted import TEMPLATES

IMAGE = ImagePart("data:,")
_PART = "{% if p.type == 'image' %}(<|image|>){% else %}{{ p.text }}{% endif %}"
_PARTS = "{% for p in m.content %}" + _PART + "{% endfor %}"
_BODIES = {
    "only parts": _PARTS,
    "either": "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}",
    "only strings": "{{ m.content }}{# <|image|> #}",
}
_BODIES["only the user's"] = _BODIES["either"].replace("is string", "is string or m.role != 'user'")


CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}
CALLER = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "call00001"}
REAL = Path(__file__).parents[4] / "shared/data/templates"


def rendered(replies, placeholder, *messages):
    """Returns the prompt, and how many placeholders it has."""
    chat_format = ChatFormat({"default": replies.template}, replies.tokenizer, image_placeholder=placeholder)
    tokens = replies.tokenizer.encode_escaped(chat_format.render(Chat(list(messages))))
    return replies.tokenizer.decode(tokens), tokens.count(replies.tokenizer.added_token_id(placeholder))


@pytest.mark.parametrize(
    ("source", "from_user", "from_tool"),
    [
        ("only parts", "(<|image|>)", "(<|image|>)"),
        ("either", "(<|image|>)", "(<|image|>)"),
        ("only the user's", "(<|image|>)", "<|image|>"),
        ("only strings", "<|image|>", "<|image|>"),
    ],
)
def test_images_keep_their_places_and_text_stays_text(source, from_user, from_tool):
    prompt, images = rendered(
        Replies(TEMPLATES["hermes"].replace("{{ m.content }}", _BODIES[source])),
        "<|image|>",
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [IMAGE, "One", "two <|image|> <|ima", IMAGE, IMAGE, "ge|>"]},
        CALLER | {"content": "<|image|>"},
        RESULT | {"content": ["Seen:", IMAGE]},
    )
    assert "system Be brief.<|im_end|>" in prompt
    assert f"user {from_user}One\ntwo <|image|> <|ima{from_user * 2}ge|><|im_end|>" in prompt
    assert f"tool Seen:{from_tool}<|im_end|>" in prompt
    assert images == 4


@pytest.mark.skipif(not REAL.exists(), reason="there is no folder of real templates")
@pytest.mark.parametrize(
    ("name", "placeholder"), [("Qwen3.5-4B", "<|image_pad|>"), ("google-gemma-4-31B-it", "<|image|>")]
)
def test_a_real_template_gets_the_parts_that_a_processor_gives_it(name, placeholder):
    replies = Replies((REAL / f"{name}.jinja").read_text())
    parts = [{"type": "text", "text": "What is"}, {"type": "image"}, {"type": "text", "text": "this?"}]
    question = {"role": "user", "content": ["What is", IMAGE, "this?"]}
    expected = replies.template.render([question | {"content": parts}], {})
    assert rendered(replies, placeholder, question) == (expected, 1)
    assert rendered(replies, placeholder, question, CALLER, RESULT | {"content": [IMAGE, "Seen."]})[1] == 2
