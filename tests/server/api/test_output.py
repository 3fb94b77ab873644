"""What comes back, streamed and not."""

import json
import time

import pytest

from tests.support import tiny
from tests.support.scripted import scripted

STORY = {"prompt": "Once upon a time, in a harbour town,", "max_tokens": 24}


def token(piece):
    return str(tiny.tokenizer().token_to_id(piece))


def both_ways(server, **fields):
    """The plain reply, once the stream has been seen to agree with it."""
    whole = server.complete(**fields)
    chunks = server.complete(**fields, stream=True)
    for choice in whole.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
    return whole


def test_a_real_answer(smollm):
    question = {"messages": "What is the capital of France? Answer in one sentence.", "max_tokens": 40}
    (choice,) = smollm.chat(**question).choices
    assert "Paris" in choice.message.content
    assert "<|" not in choice.message.content
    assert choice.finish_reason == "stop"
    chunks = [chunk.choices[0] for chunk in smollm.chat(**question, stream=True)]
    assert chunks[0].delta.role == "assistant"
    assert "".join(chunk.delta.content or "" for chunk in chunks) == choice.message.content
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_the_bytes_of_a_stream(server):
    response = server.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert len({json.loads(event.removeprefix("data: "))["id"] for event in events}) == 1


def test_choices_differ_and_repeat_with_the_seed(server):
    def texts(seed):
        return [choice.text for choice in both_ways(server, n=4, seed=seed, temperature=1).choices]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2)}) == 8


def test_more_choices_than_can_run_at_once(server):
    choices = server.complete(["a", "b"], n=100, max_tokens=2).choices
    assert [choice.index for choice in choices] == list(range(200))
    assert [choice.text for choice in choices[99:101]] == [
        c.text for c in server.complete(["a", "b"], max_tokens=2).choices
    ]


def test_stop_strings(smollm):
    text = smollm.complete(**STORY).choices[0].text
    for start, stop in [(0, 2), (14, 16), (22, 41)]:
        (choice,) = both_ways(smollm, **STORY, stop=[text[-9:], text[start:stop]]).choices
        assert (choice.text, choice.finish_reason) == (text[: text.index(text[start:stop])], "stop")
    (choice,) = both_ways(smollm, **STORY, stop=text[-9:] + "never").choices
    assert (choice.text, choice.finish_reason) == (text, "length")


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_every_end_token_stops_unless_ignored(server, end):
    reply = both_ways(server, logit_bias={token(end): 100})
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        "",
        "stop",
        1,
    )
    assert both_ways(server, logit_bias={token(end): 100}, ignore_eos=True).usage.completion_tokens == 16


def test_no_chunk_splits_a_character(server):
    halves = {token("Ã"): 100, token("©"): 100}  # the two bytes of é
    text = both_ways(server, logit_bias=halves, temperature=5, seed=3, max_tokens=60).choices[0].text
    assert set(text) == {"é", "\ufffd"}
    assert both_ways(server, logit_bias={token("Ã"): 100}, max_tokens=1).choices[0].text == "\ufffd"


def test_usage(server):
    fields = {"prompt": tiny.tokens(40, "usage"), "n": 3, "max_tokens": 5, "ignore_eos": True}
    usage = server.complete(**fields).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (40, 15, 55)
    assert usage.prompt_tokens_details.cached_tokens == 0
    assert not any(chunk.usage for chunk in server.complete(**fields, stream=True))
    *chunks, last = server.complete(**fields, stream=True, stream_options={"include_usage": True})
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (
        [],
        55,
        32,
    )


def test_stop_token_ids_and_min_tokens(server):
    fields = {"logit_bias": {token("z"): 100, token("y"): 90}, "stop_token_ids": [int(token("z"))]}
    assert both_ways(server, **fields).choices[0].text == ""
    assert both_ways(server, **fields, min_tokens=3).choices[0].text == "yyy"
    assert both_ways(server, logit_bias={token("z"): 100}, stop="z", min_tokens=3).choices[0].text == "zzz"


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_changes_what_repeats(server, penalty):
    fields = {"logit_bias": {token(letter): 100 for letter in "abcdefghijklmnop"}, "max_tokens": 8}
    rewarded, penalized = (server.complete(**fields, **{penalty: value}).choices[0].text for value in (-2, 2))
    assert len(set(rewarded)) < len(set(penalized))


def test_a_salt_keeps_caches_apart(server):
    replies = [server.complete(tiny.tokens(20, "salted"), cache_salt=salt) for salt in "aba"]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 0, 16]


@pytest.mark.parametrize(("seconds", "commented"), [(1, True), (0, False)])
def test_a_silent_stream_gets_comments_unless_they_are_off(tmp_path, monkeypatch, seconds, commented):
    with scripted(tmp_path, keepalive_seconds=seconds) as server:
        forward = server.backend.forward
        monkeypatch.setattr(server.backend, "forward", lambda chunks: time.sleep(2) or forward(chunks))
        text = server.http.post("/v1/completions", json={"prompt": "a", "stream": True, "max_tokens": 1}).text
    assert text.startswith(":") == commented
    assert [line for line in text.splitlines() if line.startswith("data:")][-1] == "data: [DONE]"


def test_a_stop_string_may_spell_a_control_token(server):
    biased = {"logit_bias": {str(tiny.CONTROL_TOKENS.index("<|im_start|>")): 100}, "max_tokens": 5}
    assert server.complete(**biased).choices[0].finish_reason == "length"
    for ask in (server.complete, server.chat):
        reply = ask(stop=["<|im_start|>"], **biased)
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)
