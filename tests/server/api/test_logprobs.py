import math

import numpy as np
import pytest

from tests.support import tiny
from tests.support.real import GPT2, PASSAGE
from tests.support.scripted import scripted
from tests.support.servers import serving


def test_prompt_scores_are_those_of_transformers():
    saved = np.load(tiny.GOLDEN / "real.npz")
    with serving(GPT2, quantization="none", max_num_seqs=1, kv_cache_tokens=256) as server:
        reply = server.complete(PASSAGE, echo=True, logprobs=5, max_tokens=0)
    (choice,) = reply.choices
    logprobs = choice.logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (PASSAGE, "length", 0)
    assert (
        len(logprobs.tokens) > 2 * server.runtime.engine.backend.capacity.outputs
    )  # so it took several steps
    assert "".join(logprobs.tokens) == PASSAGE
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:n])) for n in range(len(logprobs.tokens))]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    places = zip(
        logprobs.tokens[1:],
        logprobs.token_logprobs[1:],
        logprobs.top_logprobs[1:],
        saved["gpt2.logprobs"][:-1],
        strict=True,
    )
    for token, logprob, top, expected in places:
        assert list(top.values())[:5] == pytest.approx(expected[:5], abs=0.03)
        assert top[token] == logprob


def test_scoring_a_reply_gives_its_own_logprobs_also_on_a_cache_hit(server):
    prompt = tiny.tokens(100, "scored")
    fields = {"logprobs": 2, "ignore_eos": True, "max_tokens": 1, "echo": True}
    first, again = (server.complete(prompt, **fields).choices[0] for _ in range(2))
    assert first == again
    assert len(first.logprobs.tokens) == 101
    plain = server.complete(prompt[:60], logprobs=0, max_tokens=1, logit_bias={str(prompt[60]): 100})
    assert plain.usage.prompt_tokens_details.cached_tokens == 48
    assert plain.choices[0].logprobs.token_logprobs == first.logprobs.token_logprobs[60:61]


def test_a_stream_has_the_same_logprobs(server):
    fields = {"prompt": "héllo", "echo": True, "logprobs": 3, "stop": "never", "temperature": 1, "seed": 2}
    whole = server.complete(**fields).choices[0]
    chunks = [chunk.choices[0] for chunk in server.complete(**fields, stream=True)]
    assert whole.text.startswith("héllo")
    assert whole.logprobs.tokens[:3] == ["h", "bytes:\\xc3", "bytes:\\xa9"]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for key, values in whole.logprobs.to_dict().items():
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, key)] == values


def test_the_end_token_is_scored_too(server):
    logprobs = server.complete(logprobs=0, logit_bias={"2": 100}).choices[0].logprobs
    assert (logprobs.tokens, list(logprobs.top_logprobs[0])) == (["<|im_end|>"], ["<|im_end|>"])


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 2, "top_k": 3, "repetition_penalty": 3}, {"structured_outputs": {"choice": ["z"]}}],
)
def test_logprobs_come_before_temperature_and_masks(server, fields):
    def top(**more):
        entry = (
            server.chat(logprobs=True, top_logprobs=20, logit_bias={"70": 100}, **more)
            .choices[0]
            .logprobs.content[0]
        )
        return entry.top_logprobs

    assert top(**fields) == top()
    assert 0.1 < sum(math.exp(each.logprob) for each in top()) < 1


def test_bytes_join_to_the_content_even_for_part_of_a_character(tmp_path):
    with scripted(tmp_path) as server:
        server.backend.say("é the end")
        (choice,) = server.chat(logprobs=True, stop="he").choices
    assert choice.message.content == "é t"
    assert [each.bytes for each in choice.logprobs.content] == [[0xC3], [0xA9], list(b" t")]


@pytest.mark.parametrize("echo", [False, True])
def test_offsets_index_the_text_after_bytes_that_make_no_character(server, echo):
    pieces = server.runtime.model.tokenizer.token_bytes
    likely = {str(pieces.index(piece)): 100 for piece in (b"\xe6", b"\x9d", b"\xf0", b"a", b"b")}
    prompt = [pieces.index(piece) for piece in (b"\xe6", b"a", b"\xe6")]
    fields = {"logit_bias": likely, "temperature": 2, "seed": 1, "n": 4, "max_tokens": 60, "logprobs": 0}
    for choice in server.complete(prompt, echo=echo, **fields).choices:
        places = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
        letters = [(offset, token) for token, offset in places if token in ("a", "b")]
        assert letters == [(offset, letter) for offset, letter in enumerate(choice.text) if letter in "ab"]
        assert "\ufffd" in choice.text
