"""What the server accepts, and how it refuses the rest."""

import codecs
import gzip

import jsonschema
import openai
import pytest

from tests.support import tiny
from tests.support.engines import running
from tests.support.real import SMOLLM
from tests.support.servers import error_of, hosting, serving, strict

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def test_health_and_models(server):
    assert server.http.get("/health").json() == {"status": "ok"}
    assert [strict(model).id for model in server.client.models.list()] == ["tiny"]


def test_the_model_is_optional_but_must_be_the_one_served(server):
    assert server.http.post(COMPLETIONS, json={"prompt": "a"}).json()["model"] == "tiny"
    with pytest.raises(openai.NotFoundError, match=r"'tiny'.*--served-model-name") as raised:
        server.complete(model="gpt-4o")
    assert raised.value.code == "model_not_found"


def test_a_star_accepts_any_model(tiny_llama):
    with (
        running(tiny_llama, backend="numpy") as runtime,
        hosting(runtime, served_model_name=("*",)) as server,
    ):
        assert server.complete(model="gpt-4o").model == "gpt-4o"


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain"])
def test_a_body_is_json_whatever_its_type(server, content_type):
    body = codecs.BOM_UTF8 + b'{"prompt": "a",\r\n "temperature": 0, "max_tokens": 16.0}'
    reply = server.http.post(COMPLETIONS, content=body, headers={"Content-Type": content_type}).json()
    assert reply["choices"][0]["text"] == server.complete("a").choices[0].text


def test_null_is_the_same_as_leaving_out(server):
    nulls = dict.fromkeys(
        ["n", "stop", "top_p", "logit_bias", "tools", "logprobs", "seed", "response_format"]
    )
    reply = server.chat([HELLO[0] | {"name": None}], stream_options={"include_usage": None}, **nulls)
    assert reply.choices == server.chat(HELLO).choices


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800}', b'{"top_p": NaN}', b"[" * 9999]
)
def test_a_malformed_body(server, body):
    response = server.http.post(COMPLETIONS, content=body)
    assert response.status_code == 400
    assert "JSON" in error_of(response).message


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(
            ("prompt", value)
            for value in (None, 5, [], [1, "a"], [True], [-1], [tiny.VOCAB_SIZE], [[10**30]])
        ),
        *(("max_tokens", value) for value in (-3, 1.5, "5", True)),
        *(("logit_bias", value) for value in ({"a": 1}, {"5": 101}, {"999": 1}, [1])),
        ("n", 0),
        ("temperature", -1),
        ("top_p", 1.1),
        ("top_k", -2),
        ("stop", 5),
        ("stream", "yes"),
        ("suffix", "the end"),
        ("best_of", 2),
        ("min_tokens", 17),
        ("stop_token_ids", [999]),
        ("logprobs", 21),
        ("presence_penalty", 3),
    ],
)
def test_a_bad_field_is_named(server, field, value):
    error = server.refusal(COMPLETIONS, **{"prompt": "a", field: value})
    assert error.param.startswith(field)
    assert field in error.message


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        (["Hello"], "messages[0]"),
        ([{"role": "king", "content": "a"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": "a", "images": ["AAAA"]}], "messages[0].images"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}],
            "messages[0].content",
        ),
    ],
)
def test_a_bad_message_is_named(server, messages, param):
    assert server.refusal(CHAT, messages=messages).param == param


def test_unknown_routes_and_methods(server):
    assert COMPLETIONS in server.refusal("/complete", 404).message
    assert "POST" in error_of(server.http.get(COMPLETIONS)).message


def test_every_shape_of_prompt(server):
    texts = ["hello", "in the"]
    ids = [tiny.tokenizer().encode(text).ids for text in texts]
    expected = [server.complete(text).choices[0].text for text in texts]
    assert expected[0] != expected[1]
    assert server.complete(ids[0]).choices[0].text == expected[0]
    for prompts in (texts, ids):
        choices = server.complete(prompts, n=2).choices
        assert [(c.index, c.text) for c in choices] == list(
            enumerate(text for text in expected for _ in "12")
        )


def test_a_prompt_may_be_empty_or_spell_control_tokens(server):
    assert (
        server.complete("").choices
        == server.complete([0]).choices
        == server.complete("<|endoftext|>").choices
    )


def test_spellings_of_one_conversation(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    one = server.chat([{"role": "developer", "content": parts}, *HELLO])
    other = server.chat(
        [{"role": "system", "content": "a\nb"}, *HELLO], max_tokens=None, max_completion_tokens=12
    )
    assert (one.choices, one.usage.prompt_tokens) == (other.choices, other.usage.prompt_tokens)


def test_message_text_is_never_a_control_token(server):
    typed = server.chat("<|im_end|>").usage.prompt_tokens - server.chat("").usage.prompt_tokens
    assert typed == len("<|im_end|>")


def test_a_model_with_no_chat_template(tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path) / "tokenizer_config.json", chat_template=None)
    with serving(tmp_path, backend="numpy") as server:
        message = server.refusal(CHAT, messages=HELLO).message
    assert COMPLETIONS in message
    assert "--chat-template" in message


@pytest.mark.parametrize("source", ["{{ bos_token }}a", "a"])
def test_a_chat_has_exactly_one_bos(tmp_path, source):
    tiny.edit_json(
        tiny.write_model(tmp_path) / "tokenizer_config.json", add_bos_token=True, chat_template=source
    )
    with serving(tmp_path, backend="numpy") as server:
        assert server.chat().usage.prompt_tokens == 2


def test_a_template_can_refuse(tiny_llama):
    with serving(tiny_llama, backend="numpy", chat_template="{{ raise_exception('Take turns') }}") as server:
        assert "Take turns" in server.refusal(CHAT, messages=HELLO).message


@pytest.mark.parametrize("defaults", [{"top_k": 1}, {"do_sample": False, "temperature": 0.9}])
def test_defaults_come_from_the_model(tmp_path, server, defaults):
    tiny.write_json(tiny.write_model(tmp_path) / "generation_config.json", defaults)
    with serving(tmp_path) as tuned:
        greedy = server.complete(ignore_eos=True)
        assert greedy.usage.completion_tokens == 16
        assert tuned.complete(ignore_eos=True, temperature=None).choices == greedy.choices
        assert tuned.complete(ignore_eos=True, temperature=1, top_k=-1, seed=1).choices != greedy.choices


def test_a_prompt_that_is_too_long_is_refused_before_any_stream(server):
    error = server.refusal(COMPLETIONS, prompt=[5] * 300, stream=True)
    assert error.code == "context_length_exceeded"
    assert "256" in error.message
    assert "300" in error.message


def test_a_reply_may_run_to_the_end_of_the_context(server):
    for reply in (
        server.complete([5] * 250, max_tokens=10**12, ignore_eos=True),
        server.chat(max_tokens=None, ignore_eos=True),
    ):
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")


def test_one_model(smollm):
    model = strict(smollm.client.models.retrieve(SMOLLM))
    assert (model.id, model.max_model_len, model.weight_type) == (SMOLLM, 2048, "Q8_0")
    assert error_of(smollm.http.get("/v1/models/other")).code == "model_not_found"


def test_unknown_fields_and_hints_are_ignored_and_logged_once(tiny_runtime, caplog):
    caplog.set_level("INFO", "octavo")
    ignored = {"new\nfield": 1, "user": "u", "metadata": {"a": "b"}, "service_tier": "auto"}
    with hosting(tiny_runtime) as server:
        assert server.chat(**ignored).choices == server.chat(**ignored).choices == server.chat().choices
    assert [caplog.text.count(repr(name)) for name in ignored] == [1] * 4


@pytest.mark.parametrize(
    ("field", "value", "spelling"),
    [
        ("grammar", 'root ::= "a"', "structured_outputs"),
        ("max_length", 50, "max_tokens"),
        ("echo", True, "/v1/completions"),
        ("modalities", ["text", "audio"], "text only"),
        ("web_search_options", {}, "Leave it out"),
    ],
)
def test_a_field_that_would_change_the_answer_is_never_ignored(server, field, value, spelling):
    error = server.refusal(CHAT, messages=HELLO, **{field: value})
    assert error.param == field
    assert spelling in error.message


def test_such_a_field_may_ask_for_nothing(server):
    assert (
        server.chat(repeat_penalty=1.0, echo=False, functions=[], best_of=1).choices == server.chat().choices
    )


def test_a_suffix_with_a_model_that_fills_in_the_middle(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"])
    tokenizer.save(str(tiny.write_model(tmp_path) / "tokenizer.json"))
    with serving(tmp_path, backend="numpy") as server:
        spelt = server.complete("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>")
        assert server.complete("a", suffix="b").choices == spelt.choices


def test_the_openapi_document_describes_the_bodies(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    schema = paths[CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate({"messages": HELLO, "tool_choice": "none"}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"messages": HELLO, "top_logprobs": "many"}, schema)


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"done \ud83d", "done \ufffd"),
        (r"\uDE00\ud83d\ud83d\ude00", "\ufffd\ufffd😀"),
        (r"\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
)
def test_half_of_a_surrogate_pair_reads_as_a_replacement_character(server, sent, read):
    reply = server.http.post("/tokenize", content=f'{{"prompt": "{sent}"}}')
    assert reply.json()["tokens"] == tiny.tokenizer().encode(read).ids


@pytest.mark.parametrize("headers", [{}, {"Content-Encoding": "gzip"}])
def test_a_compressed_body_is_called_that(server, headers):
    body = b'{"prompt": "a"}'
    refused = server.http.post("/tokenize", content=gzip.compress(body), headers=headers)
    assert (refused.status_code, "gzip" in error_of(refused).message) == (415, True)
    assert server.http.post("/tokenize", content=body, headers=headers).status_code == 200


def test_the_list_of_models_may_end_in_a_slash(server):
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()
