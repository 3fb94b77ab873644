"""Other servers' spellings of fields and routes."""

import json
from string import ascii_letters

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import octavo
from tests.support.scripted import said, scripted
from tests.support.servers import error_of, eventually, hosting

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = {COMPLETIONS: {"prompt": "Hello"}, CHAT: {"messages": HELLO}, RESPONSES: {"input": HELLO}}
SCHEMA = {"const": [7]}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), "thinks") as server:
        yield server


def answer(server, route, **fields):
    """Returns the reply's text and its length in tokens, on any route."""
    response = server.http.post(route, json=PROMPTS[route] | fields)
    assert response.status_code == 200, response.text
    reply = response.json()
    if route == RESPONSES:
        texts = [part["text"] for item in reply["output"] for part in item["content"]]
        return texts, reply["usage"]["output_tokens"]
    texts = [choice.get("text") or choice.get("message") for choice in reply["choices"]]
    return texts, reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("route", PROMPTS)
@pytest.mark.parametrize(
    ("alias", "own"),
    [
        ({"repeat_penalty": 0.1}, {"repetition_penalty": 0.1}),
        ({"typ_p": 0.1}, {"typical_p": 0.1}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"random_seed": 2, "seed": None}, {"seed": 2}),
        ({"n_predict": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"max_output_tokens": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"options": {"num_predict": 3, "num_gpu": 1}, "max_tokens": None}, {"max_tokens": 3}),
        ({"extra_body": {"top_k": 1}}, {"top_k": 1}),
        ({"stop_sequences": list(ascii_letters)}, {"stop": list(ascii_letters)}),
        ({"guided_json": json.dumps(SCHEMA)}, {"structured_outputs": {"json": SCHEMA}}),
        ({"json_schema": {"name": "a", "schema": SCHEMA}}, {"structured_outputs": {"json": SCHEMA}}),
        ({"format": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"format": "json"}, {"structured_outputs": {"json_object": True}}),
        ({"response_format": {"type": "json_object"}}, {"text": {"format": {"type": "json_object"}}}),
        ({"guided_regex": "[0-9]{3}"}, {"structured_outputs": {"regex": "[0-9]{3}"}}),
        ({"guided_decoding": {"choice": ["ab"]}}, {"structured_outputs": {"choice": ["ab"]}}),
        ({"guided_grammar": 'start: "ab"'}, {"structured_outputs": {"grammar": 'start: "ab"'}}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_an_alias_does_what_the_field_does(server, route, alias, own):
    usual = {"seed": 1, "max_tokens": 8}
    assert answer(server, route, **usual | alias) == answer(server, route, **usual | own)
    assert answer(server, route, **usual | alias) != answer(server, route, **usual)


@pytest.mark.parametrize("route", PROMPTS)
@pytest.mark.parametrize("field", ["max_tokens", "n_predict", "max_completion_tokens"])
def test_minus_one_tokens_is_no_limit(server, route, field):
    text = "x" * 200
    prompt = {COMPLETIONS: {"prompt": text}, CHAT: {"messages": [HELLO[0] | {"content": text}]}}
    body = prompt.get(route, {"input": text}) | {field: -1, "ignore_eos": True}
    assert server.http.post(route, json=body).json()["usage"]["total_tokens"] == 256


def test_a_seed_of_minus_one_is_no_seed(server):
    fields = {"seed": -1, "temperature": 5, "ignore_eos": True}
    assert server.complete(**fields).choices != server.complete(**fields).choices


@pytest.mark.parametrize(
    ("route", "fields", "names"),
    [
        (CHAT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty and repeat_penalty"),
        (CHAT, {"n_predict": 3, "max_new_tokens": 4}, "n_predict and max_new_tokens"),
        (CHAT, {"n_predict": 3, "max_completion_tokens": 4}, "max_completion_tokens and n_predict"),
        (CHAT, {"options": {"top_k": 3}, "top_k": 4}, "top_k and options.top_k"),
        (CHAT, {"think": False, "reasoning_effort": "high"}, "reasoning_effort and think"),
        (CHAT, {"think": True, "reasoning": {"effort": "none"}}, "reasoning.effort and think"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex or guided_choice"),
        (CHAT, {"guided_regex": "a", "format": "json"}, "format or guided_regex"),
        (RESPONSES, {"reasoning_effort": "low", "reasoning": {"effort": "high"}}, "and reasoning_effort"),
    ],
)
def test_spellings_that_disagree_are_both_named(server, route, fields, names):
    assert names in server.refusal(route, **PROMPTS[route], **fields).message


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 3, "n_predict": 3},
        {"max_tokens": 3, "n_predict": -1},
        {"repetition_penalty": 0.1, "repeat_penalty": 1},
        {"stop": "e", "stop_sequences": ["e"]},
        {
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            "guided_json": SCHEMA,
        },
        {"top_k": 1, "verbosity": "low", "think": None, "text": {"verbosity": "high"}},
    ],
)
def test_a_spelling_that_adds_nothing_changes_nothing(server, fields):
    assert server.chat(**fields).choices == server.chat(**dict([next(iter(fields.items()))])).choices


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"repeat_penalty": "high"}, "repeat_penalty"),
        (CHAT, {"options": {"repeat_penalty": -1}}, "options.repeat_penalty"),
        (CHAT, {"options": {"mirostat": 2}}, "options.mirostat"),
        (CHAT, {"stop_sequences": ["a", 5]}, "stop_sequences[1]"),
        (CHAT, {"stop_sequences": ["a"] * 65}, "stop_sequences"),
        (CHAT, {"guided_regex": "("}, "guided_regex"),
        (CHAT, {"guided_grammar": 'root ::= "a"'}, "guided_grammar"),
        (CHAT, {"grammar": 'root ::= "a"'}, "grammar"),
        (CHAT, {"think": "hard"}, "think"),
        (CHAT, {"thinking": {"type": "deep"}}, "thinking.type"),
        (CHAT, {"thinking": {"budget_tokens": "few"}}, "thinking.budget_tokens"),
        (CHAT, {"reasoning": {"exclude": True}}, "reasoning.exclude"),
        (CHAT, {"functions": [{"name": "a b"}]}, "functions[0].name"),
        (CHAT, {"messages": [HELLO[0] | {"prefix": True}]}, "messages[0].prefix"),
        (CHAT, {"messages": [{"role": "assistant", "prefix": True}, *HELLO]}, "messages[0].prefix"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {}}]}, "messages[0].function_call.name"),
        (RESPONSES, {"response_format": {"type": "xml"}}, "response_format.type"),
        (COMPLETIONS, {"thinking": {"type": "enabled"}}, "thinking"),
        (COMPLETIONS, {"thinking_budget_tokens": 5}, "thinking_budget_tokens"),
    ],
)
def test_an_error_names_the_field_as_it_was_spelt(server, route, fields, param):
    error = server.refusal(route, **PROMPTS[route] | fields)
    assert error.param == param
    assert error.message.startswith(param)


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("fields", "is_on"),
    [
        ({"think": False}, False),
        ({"think": "high"}, True),
        ({"enable_thinking": False}, False),
        ({"enable_thinking": True}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning": {"effort": "none", "summary": "auto"}}, False),
        ({"reasoning_effort": "none"}, False),
    ],
)
def test_switches_for_reasoning(thinker, route, fields, is_on):
    tokens = thinker.http.post(f"{route}/render", json=PROMPTS[route] | fields).json()["token_ids"]
    assert thinker.runtime.model.tokenizer.decode(tokens).endswith("</think>") != is_on


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    "budget",
    [
        {"reasoning_budget": 3},
        {"thinking_budget_tokens": 3},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
        {"reasoning": {"max_tokens": 3}},
    ],
)
def test_budgets_for_reasoning(thinker, route, budget):
    thinker.backend.say("<think>\n123456789\n</think>\n\nDone")
    cut = answer(thinker, route, temperature=0, **budget)
    assert cut == answer(thinker, route, temperature=0, thinking_token_budget=3)
    assert "1" in str(cut[0])
    assert "1234" not in str(cut[0])


@pytest.mark.parametrize("flag", ["prefix", "partial"])
def test_a_flag_on_the_last_message_continues_it(thinker, flag):
    begun = {"role": "assistant", "content": "One, two,"}
    assert said(thinker, " three", [*HELLO, begun | {flag: True}])[1] == " three"
    assert thinker.backend.prompt.endswith("One, two,")


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize("field", ["system", "system_prompt", "instructions"])
def test_a_system_prompt_beside_the_messages(server, route, field):
    expected = server.http.post(
        "/tokenize", json={"messages": [{"role": "system", "content": "Shh"}, *HELLO]}
    )
    rendered = server.http.post(f"{route}/render", json=PROMPTS[route] | {field: "Shh"})
    assert rendered.json()["token_ids"] == expected.json()["tokens"]


def test_any_tool_is_a_required_one(thinker):
    tools = [{"type": "function", "function": {"name": "now"}}]
    assert said(thinker, "No.", tools=tools, tool_choice="any", think=False)[2][0] == ("now", "{}")


def test_functions_are_answered_in_their_own_shape(thinker):
    thinker.backend.say(CALL + CALL.replace("Oslo", "Rome"))
    fields = {"functions": [WEATHER], "max_tokens": 200, "think": False}
    (choice,) = thinker.chat(**fields).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)

    chunks = [chunk.choices[0] for chunk in thinker.chat(stream=True, **fields)]
    parts = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert [part.name for part in parts if part.name] == ["weather"]
    assert "".join(part.arguments for part in parts) == call.arguments
    assert chunks[-1].finish_reason == "function_call"

    thinker.backend.say("Cold.")
    result = {"role": "function", "name": "weather", "content": "Snow"}
    assert thinker.chat([*HELLO, choice.message, result], **fields).choices[0].message.content == "Cold."
    assert f"{CALL}<|im_end|><|im_start|>tool Snow" in thinker.backend.prompt
    forced = thinker.chat(function_call={"name": "weather"}, **fields)
    assert forced.choices[0].message.function_call.name == "weather"


def test_embeddings_have_only_their_own_aliases(server):
    reply = server.http.post("/v1/embeddings", json={"input": "a", "format": "float", "output_dimension": 3})
    assert len(reply.json()["data"][0]["embedding"]) == 3


@pytest.mark.parametrize(
    ("alias", "own"),
    [
        ({"think": False}, {"thinking": {"type": "disabled"}}),
        ({"reasoning_budget": 3}, {"thinking": {"type": "enabled", "budget_tokens": 3}}),
        ({"format": "json"}, {"output_config": {"format": {"type": "json_object"}}}),
        ({"guided_choice": ["No"]}, {"structured_outputs": {"choice": ["No"]}}),
    ],
)
def test_aliases_on_anthropics_route(thinker, alias, own):
    def content(**fields):
        body = {"messages": HELLO, "max_tokens": 30, "temperature": 0, **fields}
        return thinker.http.post("/messages", json=body).json()["content"]

    thinker.backend.say("<think>\n123456789\n</think>\n\nDone")
    assert content(**alias) == content(**own) != content()


def test_every_route_answers_without_v1(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for path in (path for path in paths if path.startswith("/v1/")):
        for method in paths[path]:
            long, short = (server.http.request(method, each, json={}) for each in (path, path[3:]))
            assert short.status_code == long.status_code
            assert short.json() == long.json()


def test_a_route_without_v1_has_the_same_key_limits_metrics_and_log(tiny_runtime, caplog):
    caplog.set_level("INFO", "octavo")
    with hosting(tiny_runtime, api_key=("secret",), max_body_bytes=100) as server:
        assert error_of(server.http.get("/models")).code == "invalid_api_key"
        server.http.headers["Authorization"] = "Bearer secret"
        server.refusal("/completions", 413, prompt="a" * 100)
        assert server.http.post("/completions", json={"prompt": "a"}).status_code == 200
        series = 'octavo_requests_total{route="/v1/completions",status="200"} 1'
        eventually(lambda: series in server.http.get("/metrics").text)
    logged = {record.fields["path"] for record in caplog.records if hasattr(record, "fields")}
    assert logged == {"/v1/models", "/v1/completions"}


def test_a_mounted_application_answers_without_v1(tiny_llama):
    app = octavo.create_app(tiny_llama, backend="numpy", progress=False)
    with TestClient(Starlette(routes=[Mount("/llm", app)])) as client:
        assert client.get("/llm/models").json()["data"][0]["id"] == "tiny"
    app.close()
