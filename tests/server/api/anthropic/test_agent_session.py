"""A coding agent's session, in requests shaped as Claude Code's are, keeps its prompt in the prefix cache."""

from itertools import pairwise

import pytest
from anthropic.types import Message

from tests.support import tiny
from tests.support.anthropic_client import prompt_of, prompt_tokens
from tests.support.scripted import HERMES_CALL, refuse_if, template
from tests.support.servers import serving

_ONLY_FIRST_SYSTEM = refuse_if("m.role == 'system' and m is not sameas messages[0]")
_STRICT = template(HERMES_CALL, check=_ONLY_FIRST_SYSTEM)
_USER_SPEAKS_LATER = "messages[loop.index:] | selectattr('role', 'eq', 'user') | list"
TEMPLATES = {
    "knows no tools": tiny.CHATML,
    # As Qwen3.5's does.
    "drops reasoning before a user turn": _STRICT.replace(
        "{{ m.reasoning_content }}", f"{{{{ '' if {_USER_SPEAKS_LATER} else m.reasoning_content }}}}"
    ),
    # As Mistral Nemo's does.
    "shows the system only in a last user turn": _STRICT.replace(
        "{{ m.content }}",
        "{% if m.role == 'user' and loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}",
    ).replace("m in messages", "m in messages if m.role != 'system' or m is not sameas messages[0]"),
}
CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 200},
        "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
        "labels": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    },
    "required": ["name"],
    "additionalProperties": False,
}
TOOLS = [{"name": "Find", "description": "Loads a tool.", "input_schema": SCHEMA}]
DEFERRED = {"name": "Draw", "description": "Draws.", "input_schema": SCHEMA, "defer_loading": True}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def exchange(number, name, result):
    thought = {"type": "thinking", "thinking": "What comes next? " * 5, "signature": "c2ln"}
    call = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {"name": "a"}}
    return [
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": result}]},
    ]


def session():
    """Yields each request. The billing header and the places of `cache_control` differ every time."""
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    additions = [
        [
            {"role": "user", "content": [text("<reminder>Be careful.</reminder>"), text("Draw a book.")]},
            {"role": "system", "content": [text("The folder is /home/project.", **CACHED)]},
        ],
        exchange(1, "Find", [{"type": "tool_reference", "tool_name": "Draw"}]),
        [*exchange(2, "Draw", [image]), {"role": "system", "content": "A file has changed."}],
        exchange(3, "Draw", "Drawn."),
    ]
    messages = []
    for number, added in enumerate(additions):
        messages = [*messages, *added]
        yield {
            "system": [
                text(f"x-anthropic-billing-header: cc_version=2.1.{number}; cc_entrypoint=cli;"),
                text("You help with a project. " * 8, **CACHED if number % 2 else {}),
            ],
            "messages": messages,
            "tools": [*TOOLS, DEFERRED] if number else TOOLS,
            "metadata": {"user_id": "someone"},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "max_tokens": 1,
        }


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_finds_the_last_prompt_in_the_cache(tmp_path, name):
    tiny.edit_json(tiny.write_model(tmp_path) / "config.json", max_position_embeddings=4096)
    usages = []
    with serving(tmp_path, {"drain_seconds": 0}, backend="numpy", chat_template=TEMPLATES[name]) as server:
        for body in session():
            response = server.http.post("/v1/messages?beta=true", json=body)
            assert response.status_code == 200, response.text
            usages.append(Message.model_validate_json(response.text, strict=True).usage)
        prompt = prompt_of(server, **body)
    for earlier, later in pairwise(usages):
        assert later.cache_read_input_tokens > prompt_tokens(earlier) - 32  # all but its last two pages
    assert prompt.count("You help") == 8
    texts = ["Draw a book.", "/home/project", "Draws.", "A file has changed.", "Drawn."]
    assert sorted(texts, key=prompt.index) == texts
