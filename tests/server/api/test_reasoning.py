import pytest

from tests.support.scripted import said, scripted

THOUGHT = 'Is </thin a tag?\n\n{"é": 1}'
TOOLS = [{"type": "function", "function": {"name": "now"}}]
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.fixture(
    scope="module", params=[("thinks", True), ("thinks", False), ("opens-the-tag", True)], ids=str
)
def model(request, tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), *request.param) as server:
        server.thinking = "<think>\n" * (request.param[0] == "thinks") + f"{THOUGHT}\n</think>\n\n"
        yield server


def test_reasoning_is_kept_apart(model):
    assert said(model, model.thinking + "The <think> end") == (THOUGHT, "The <think> end", [], "stop")
    usage = model.chat(max_tokens=300).usage
    assert 10 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens - 5


def test_reasoning_that_is_cut_short(model):
    reasoning, content, _, reason = said(model, model.thinking, max_tokens=15)
    assert THOUGHT.startswith(reasoning)
    assert (bool(reasoning), content, reason) == (True, "", "length")


def test_a_schema_applies_after_reasoning(model):
    assert said(model, model.thinking + "No.", structured_outputs={"json": {"const": [1]}})[:2] == (
        THOUGHT,
        "[1]",
    )


def test_a_regex_that_could_match_the_tag_still_applies_to_the_content(model):
    assert said(model, model.thinking + "Yes", structured_outputs={"regex": "(?s:.{3,90})"})[:2] == (
        THOUGHT,
        "Yes",
    )


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_after_reasoning(model, tool_choice):
    script = model.thinking.replace("a tag", CALL) + CALL
    reply = said(model, script, tools=TOOLS, tool_choice=tool_choice)
    assert reply == (THOUGHT.replace("a tag", CALL), "", [("now", "{}")], "tool_calls")


def test_a_reply_that_is_paused_after_every_delta_keeps_its_parts(model, monkeypatch):
    engine = model.runtime.engine
    step = model.runtime.engine.step

    def interrupted(**options):
        events = step(**options)
        for request, _ in events:
            engine.pause(request)
            engine.resume(request)
        return events

    monkeypatch.setattr(engine, "step", interrupted)
    reply = said(model, f"{model.thinking}Looking.\n{CALL}", tools=TOOLS)
    assert reply == (THOUGHT, "Looking.", [("now", "{}")], "tool_calls")


def test_stop_strings_apply_to_the_content_only(model):
    assert said(model, model.thinking + "The tag", stop="ag")[:2] == (THOUGHT, "The t")


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_turned_off(tmp_path, off):
    with scripted(tmp_path, "thinks") as server:
        assert said(server, "<think>a", structured_outputs={"choice": ["b"]}, **off) == ("", "b", [], "stop")
        assert server.backend.prompt.endswith("</think>")


@pytest.mark.parametrize("budget", [0, 6])
@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"structured_outputs": {"choice": ["b"]}}], ids=str)
def test_a_budget_closes_the_reasoning(model, budget, fields):
    """Each of these characters takes three tokens, and the marker waits for the last of them."""
    opening = model.thinking.partition(THOUGHT)[0]
    script = opening + "東京" * 20
    reasoning, _, _, reason = said(model, script, thinking_token_budget=budget, **fields)
    assert reason == "stop"
    assert reasoning == "東京"[: 2 * bool(budget)]
    assert len(said(model, script, thinking_token_budget=-1, max_tokens=40, **fields)[0]) > 8


def test_no_effort_stops_a_model_that_reasons_all_the_same(tmp_path):
    with scripted(tmp_path, "opens-the-tag") as server:
        assert said(server, "Well, let me think", reasoning_effort="none") == ("", "", [], "stop")


def test_the_last_message_can_be_continued(model):
    question = {"role": "user", "content": "Count."}
    begun = {"role": "assistant", "content": "One, <|im_end|> two "}
    assert said(model, "<think>three", [question, begun], continue_final_message=True)[:2] == (
        "",
        "<think>three",
    )
    assert model.backend.prompt.endswith("assistant One, <|im_end|> two ")

    musing = {"role": "assistant", "content": "", "reasoning_content": "Well,"}
    assert said(model, "then.</think>Go", [question, musing], continue_final_message=True)[:2] == (
        "then.",
        "Go",
    )


@pytest.mark.parametrize(
    ("role", "fields", "cause"),
    [
        ("user", {}, "from the assistant"),
        ("assistant", {"add_generation_prompt": True}, "not both"),
        ("assistant", {"response_format": {"type": "json_object"}}, "structured output"),
    ],
)
def test_what_cannot_be_continued(server, role, fields, cause):
    messages = [{"role": "user", "content": "a"}, {"role": role, "content": "b"}]
    error = server.refusal("/v1/chat/completions", messages=messages, continue_final_message=True, **fields)
    assert cause in error.message


def test_a_budget_on_harmony_opens_the_answer_wherever_it_falls(tmp_path):
    """The model may have begun to close its reasoning, and would never open the answer by itself."""
    with scripted(tmp_path, reply_format="harmony") as server:
        for budget in (0, 2, 4, 9):
            server.backend.say(
                "<|channel|>analysis<|message|>7<|end|><|start|>assistant<|channel|>final<|message|>Hi"
            )
            (choice,) = server.chat(thinking_token_budget=budget, max_tokens=200).choices
            assert (choice.message.content, choice.finish_reason) == ("Hi" if budget else "", "stop")
            assert getattr(choice.message, "reasoning_content", "") == ("7" if budget else "")
        server.backend.say("<|channel|>analysis<|message|><|end|><|start|>assistant" * 9)
        assert server.chat(reasoning_effort="none", max_tokens=200).choices[0].finish_reason == "stop"
