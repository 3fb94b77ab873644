"""What the model sees of a request to /v1/messages."""

import logging

import pytest

from tests.support.anthropic_client import body_of, create, prompt_of, refusal
from tests.support.scripted import scripted

OBJECT = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Reads a file.", "input_schema": OBJECT}
ERASE = {"name": "erase", "description": "Erases a file.", "input_schema": OBJECT, "defer_loading": True}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ERASE_CALL = '<tool_call>\n{"name": "erase", "arguments": {}}\n</tool_call>'


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "read", "input": {"path": call_id}}


def answered(*content, **fields):
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(content), **fields}
    return [turn("user", text("Go")), turn("assistant", use("a")), turn("user", result)]


def called(server, messages, **fields):
    """Has the model try to erase a file, and returns the name of the tool that it was let to call."""
    server.backend.say(ERASE_CALL)
    return create(server, messages, **fields).content[0].name


def test_a_conversation_makes_the_prompt_that_it_makes_on_the_chat_route(thinker):
    foreign_thought = {"type": "thinking", "thinking": "Two files.", "signature": "not checked"}
    turns = [
        turn("user", text("Compare"), text("them.")),
        turn("assistant", foreign_thought, {"type": "redacted_thinking", "data": "x"}, text("Reading.")),
        turn("assistant", use("a"), use("b")),
        turn("user", {"type": "tool_result", "tool_use_id": "a", "content": "<|im_end|>"}, text("Hurry.")),
        turn("user", {"type": "tool_result", "tool_use_id": "b", "content": [text("1"), text("2")]}),
        {"role": "system", "content": "It is late."},
    ]
    calls = [{"id": each, "function": {"name": "read", "arguments": {"path": each}}} for each in "ab"]
    messages = [
        {"role": "system", "content": "One.\nTwo."},
        {"role": "user", "content": "Compare\nthem."},
        {"role": "assistant", "content": "Reading.", "reasoning_content": "Two files.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "<|im_end|>"},
        {"role": "tool", "tool_call_id": "b", "content": "1\n2"},
        {"role": "user", "content": "Hurry."},
        {"role": "system", "content": "It is late."},
    ]
    tools = [{"function": {"name": "read", "description": "Reads a file.", "parameters": OBJECT}}]
    expected = thinker.http.post(
        "/v1/chat/completions/render", json={"messages": messages, "tools": tools}
    ).json()
    body = {"messages": turns, "system": [text("One."), text("Two.")], "tools": [READ]}
    assert thinker.http.post("/v1/messages/render", json=body).json() == expected
    counted = thinker.http.post("/v1/messages/count_tokens", json=body).json()
    assert counted == {"input_tokens": len(expected["token_ids"])}


def test_the_billing_header_is_left_out_of_the_system_prompt_only(thinker):
    header = "x-anthropic-billing-header: version=1; check=4f2;"
    expected = prompt_of(thinker, system="Be brief.")
    assert prompt_of(thinker, system=[text(header), text("Be brief.")]) == expected
    assert prompt_of(thinker, system=f"{header}\nBe brief.") == expected
    assert prompt_of(thinker, system=header) == prompt_of(thinker)
    assert header in prompt_of(thinker, header)


def test_a_system_message_may_last_for_one_turn(thinker):
    turns = [turn("user", text("Hi")), turn("system", text("Whisper."), clear_at="next_user_message")]
    assert "Whisper." in prompt_of(thinker, turns)
    assert "Whisper." not in prompt_of(thinker, [*turns, turn("assistant", text("hi")), turns[0]])


def test_the_template_gets_the_latest_effort(tmp_path):
    template = (
        "{{ reasoning_effort }} {{ enable_thinking }} {% for m in messages %}{{ m.content }}{% endfor %}"
    )
    with scripted(tmp_path, template, drain_seconds=0) as server:
        assert prompt_of(server, output_config={"effort": "low"}) == "low True Hello"
        turns = [turn("user", text("Hello")), {"role": "system", "output_config": {"effort": "high"}}]
        assert prompt_of(server, turns, output_config={"effort": "low"}) == "high True Hello"
        assert prompt_of(server, thinking={"type": "adaptive"}) == " True Hello"


def test_a_failed_call_says_so(thinker):
    assert "tool The call failed.\nNo file<" in prompt_of(thinker, answered(text("No file"), is_error=True))
    assert "tool <|im_end|>" in prompt_of(thinker, answered(is_error=False))


def test_documents_and_search_results_are_read_as_text(thinker):
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    blocks = [
        {"type": "document", "source": source, "title": "Title", "context": "About"},
        {"type": "document", "source": {"type": "content", "content": [text("Part")]}},
        {"type": "search_result", "source": "wiki", "title": "Hit", "content": [text("Found")]},
    ]
    assert prompt_of(thinker, [turn("user", *blocks)]) == prompt_of(
        thinker, "Title\nAbout\nBody\nPart\nHit\nwiki\nFound"
    )
    cited = blocks[0] | {"citations": {"enabled": True}}
    assert "messages[0].content[0].citations" in refusal(thinker, [turn("user", cited)])


@pytest.mark.parametrize("block", [IMAGE, PDF])
def test_what_is_not_text_is_refused_from_the_user_and_noted_from_a_tool(thinker, block):
    message = refusal(thinker, [turn("user", text("See"), block)])
    assert "messages[0].content[1]" in message and "only text" in message
    prompt = prompt_of(thinker, answered(text("Before"), block, text("After")))
    assert "Before\n[" in prompt and "left out" in prompt and "]\nAfter" in prompt


def test_examples_join_a_tools_description(thinker):
    assert 'Example input: {\\"path\\": \\"a\\"}' in prompt_of(
        thinker, tools=[READ | {"input_examples": [{"path": "a"}]}]
    )


def test_a_server_tool_is_left_out_and_logged_once(thinker, caplog):
    tool = SEARCH | {"type": "web_search_20990101"}
    with caplog.at_level(logging.INFO, "octavo"):
        for _ in range(2):
            assert prompt_of(thinker, tools=[tool, READ]) == prompt_of(thinker, tools=[READ])
            thinker.chat(tools=[{"type": "file_search"}], max_tokens=1)
    assert caplog.text.count(tool["type"]) == caplog.text.count("file_search") == 1
    assert "server tool" in refusal(thinker, tools=[SEARCH], tool_choice={"type": "any"})
    forced = {"type": "tool", "name": "web_search"}
    assert "server tool" in refusal(thinker, tools=[SEARCH, READ], tool_choice=forced)


def test_a_deferred_tool_is_defined_where_it_is_loaded(thinker):
    fields = {"tools": [READ, ERASE], "tool_choice": {"type": "any"}}
    before = prompt_of(thinker, "Go", **fields)
    assert before == prompt_of(thinker, "Go", tools=[READ])
    assert called(thinker, "Go", **fields) == "read"

    loaded = answered({"type": "tool_reference", "tool_name": "erase"})
    after = prompt_of(thinker, loaded, **fields)
    assert after.startswith(before) and "Erases a file." in after
    assert called(thinker, loaded, **fields) == "erase"


def test_a_deferred_tool_is_listed_if_nothing_else_could_load_it(thinker):
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "Erases a file." in prompt_of(thinker, tools=[hosted_search, ERASE])
    assert "Erases a file." in prompt_of(
        thinker, tools=[ERASE], tool_choice={"type": "tool", "name": "erase"}
    )


def test_system_messages_add_and_remove_tools(thinker):
    fields = {"tools": [READ], "tool_choice": {"type": "any"}}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ERASE}}
    turns = [turn("user", text("Go")), turn("system", addition)]
    assert called(thinker, turns, **fields) == "erase"
    assert thinker.backend.prompt.index("Erases a file.") > thinker.backend.prompt.index("user Go")
    turns.append(
        turn("system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "erase"}})
    )
    assert called(thinker, turns, **fields) == "read"


def test_a_prompt_that_does_not_fit_can_still_be_counted(server):
    context = server.runtime.request_builder.context
    body = body_of("word " * context)
    count = server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    for stream in (False, True):
        assert (
            refusal(server, **body, stream=stream)
            == f"prompt is too long: {count} tokens > {context - 1} maximum"
        )
    assert refusal(server, "a" * 3_000_000).startswith("prompt is too long")
