"""`LLM` gives what the server gives, and cleans up after itself."""

import gc
import json
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

import octavo
from octavo import LLM, RequestError, SamplingParams, SettingsError
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.scripted import TEMPLATES
from tests.support.servers import eventually

GREEDY = SamplingParams(temperature=0, max_tokens=12)
ENDLESS = SamplingParams(ignore_eos=True, n=64)
HELLO = [{"role": "user", "content": "Hello"}]
LIKE_OURS = "start with --max-n /v1/embeddings"  # a user's text, which an error must quote unchanged


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, max_num_seqs=4) as llm:
        yield llm


def test_a_batch_equals_the_servers_replies(llm, server):
    prompts = [f"Prompt {'x' * n}" for n in range(11)] + [[5, 6, 7]]
    params = [SamplingParams(seed=seed, n=2, max_tokens=8) for seed in range(12)]
    for seed, result in enumerate(llm.generate(iter(prompts), params, logprobs=2)):
        reply = server.complete(prompts[seed], temperature=1, seed=seed, n=2, max_tokens=8, logprobs=2)
        for ours, theirs in zip(result.outputs, reply.choices, strict=True):
            assert (ours.index, ours.text, ours.finish_reason) == (
                theirs.index,
                theirs.text,
                theirs.finish_reason,
            )
            assert [each.logprob for each in ours.logprobs] == theirs.logprobs.token_logprobs
        assert result.usage.completion_tokens == reply.usage.completion_tokens
    together = llm.generate(prompts, params[3])
    assert [each.outputs[1].text for each in together] == [
        llm.generate(p, params[3])[0].outputs[1].text for p in prompts
    ]
    assert llm.generate([]) == llm.chat([]) == []


def test_chat_stream_and_embed_equal_the_servers(llm, server):
    message = server.chat("Hello").choices[0].message
    assert llm.chat(HELLO, GREEDY)[0].text == message.content
    longer = [*HELLO, message, {"role": "user", "content": "And?"}]  # with the openai client's own object
    assert [r.text for r in llm.chat([longer, HELLO], GREEDY)] == [
        server.chat(longer).choices[0].message.content,
        message.content,
    ]
    *pieces, last = llm.stream(HELLO, GREEDY)
    assert pieces and "".join(piece.text for piece in [*pieces, last]) == message.content
    assert last.finish_reason and last.usage.prompt_tokens
    assert (
        "".join(p.text for p in llm.stream("Once", GREEDY))
        == server.complete("Once", max_tokens=12).choices[0].text
    )
    vectors = server.client.embeddings.create(model=server.model, input=["a", "the"], dimensions=8).data
    assert llm.embed(np.array(["a", "the"]), dimensions=8).tolist() == [each.embedding for each in vectors]
    assert llm.embed([]).shape == (0, llm.embed("a").shape[1])


def test_long_texts_are_cut_when_asked(llm):
    assert np.array_equal(llm.embed("x" * 999, truncate=True), llm.embed("x" * llm.max_model_len))
    assert np.array_equal(llm.embed("12345", truncate_prompt_tokens=2), llm.embed("12"))
    assert np.array_equal(
        llm.embed("12345", truncate_prompt_tokens=2, truncation_side="left"), llm.embed("45")
    )


def test_a_message_is_continued(llm):
    begun = [*HELLO, {"role": "assistant", "content": "123"}]
    (fresh,) = llm.chat(HELLO, GREEDY)
    (continued,) = llm.chat(begun, GREEDY, continue_final_message=True, add_generation_prompt=False)
    assert continued.prompt_token_ids == fresh.prompt_token_ids + tiny.tokenizer().encode("123").ids


def test_a_budget_ends_the_reasoning(tiny_llama):
    (one,) = tiny.tokenizer().encode("1").ids
    params = SamplingParams(temperature=0, max_tokens=20, logit_bias={one: 100})
    with LLM(tiny_llama, backend="numpy", chat_template=TEMPLATES["opens-the-tag"]) as thinker:
        (output,) = thinker.chat(HELLO, params, thinking_token_budget=3)[0].outputs
    assert (output.reasoning, set(output.text)) == ("111", {"1"})


def test_the_reply_format_may_be_chosen(tiny_llama):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]
    with LLM(tiny_llama, backend="numpy", reply_format="qwen3-coder") as chosen:
        (result,) = chosen.chat(history, GREEDY)
    assert "<function=f>\n<parameter=a>" in tiny.tokenizer().decode(result.prompt_token_ids)


def test_schemas_and_tools(llm, tmp_path):
    class Verdict(BaseModel):
        mood: Literal["glad", "sad"]

    assert Verdict.model_validate_json(llm.generate("a", json_schema=Verdict)[0].text).mood
    assert llm.chat(HELLO, structured_outputs={"choice": ("yes", "no")})[0].text in ("yes", "no")
    tiny.edit_json(tiny.write_model(tmp_path) / "config.json", max_position_embeddings=2048)
    with LLM(tmp_path, backend="numpy") as roomy:
        tool = {"type": "function", "function": {"name": "judge", "parameters": Verdict.model_json_schema()}}
        (call,) = roomy.chat(HELLO, tools=[tool], tool_choice=tool)[0].outputs[0].tool_calls
    assert (call.name, list(json.loads(call.arguments))) == ("judge", ["mood"])


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda llm: llm.generate("a", max_tokens=3), TypeError, "belongs in SamplingParams"),
        (lambda llm: llm.generate("a", tools=[]), TypeError, "'tools'"),
        (lambda llm: llm.generate("a", {"n": 1}), TypeError, "not a dict"),
        (lambda llm: llm.generate(["a", "b"], [GREEDY]), RequestError, "2 prompts but 1"),
        (lambda llm: llm.generate(["a", None]), RequestError, "prompts must be a string"),
        (lambda llm: llm.generate("\ud800"), RequestError, "surrogates"),
        (lambda llm: llm.generate("a", SamplingParams(n=999)), RequestError, "max_n"),
        (lambda llm: llm.stream("x" * 999), RequestError, "maximum context length"),
        (lambda llm: llm.generate(["a", "x" * 999]), RequestError, "^Prompt 1: .*maximum context"),
        (lambda llm: llm.generate(["x" * 999, "a"], [GREEDY] * 2), RequestError, "^Prompt 0: "),
        (
            lambda llm: llm.embed(["a", "x" * 999]),
            RequestError,
            r"context .* texts\[1\] has .* pass truncate_inputs",
        ),
        (lambda llm: llm.generate(HELLO), RequestError, "use chat"),
        (lambda llm: llm.chat("Hello"), RequestError, "must be a list"),
        (
            lambda llm: llm.chat([HELLO, [{"role": "user"}]]),
            RequestError,
            r"Conversation 1: messages\[0\].content",
        ),
        (lambda llm: llm.embed("a", dimensions=0), RequestError, "dimensions must be at least 1"),
        (lambda llm: llm.embed("a", dimensions=2.5), RequestError, "dimensions must be a valid integer"),
        (lambda _: LLM(reply_format="xml"), SettingsError, "^reply_format must be .*'hermes'"),
        (lambda _: LLM(thread=2), TypeError, "Did you mean threads"),
        (lambda _: LLM(max_model_len=1), SettingsError, "^max_model_len must be from 2"),
        (lambda _: LLM(threads="many"), SettingsError, "^threads must be a valid integer"),
        (lambda llm: llm.generate(["a", "b"], [SamplingParams(n=999)] * 2), RequestError, "'s max_n sets"),
        (lambda llm: llm.chat([HELLO[0] | {"prefix": True}]), RequestError, "use continue_final_message"),
        (
            lambda _: LLM(backend="numpy", instruction_set="avx2"),
            SettingsError,
            "^instruction_set .* backend",
        ),
        (lambda _: LLM("./absent--model"), octavo.ModelError, "absent--model: missing"),
        (lambda _: LLM(f"/{LIKE_OURS}"), octavo.ModelError, f"^/{LIKE_OURS}: missing"),
        (
            lambda llm: llm.generate("a", structured_outputs={"regex": "start with --max-n ("}),
            RequestError,
            'regex "start with --max-n ',
        ),
        (
            lambda _: octavo.create_app(allowed_host=LIKE_OURS),
            SettingsError,
            f"^allowed_host .* not '{LIKE_OURS}'",
        ),
    ],
)
def test_bad_input_names_its_cause(llm, call, error, cause):
    with pytest.raises(error, match=cause):
        call(llm)


def test_threads_share_it_and_a_stream_that_is_left_stops(llm):
    engine = llm._runtime.engine
    prompts = [f"Thread {n}" for n in range(8)]
    before = engine.generated
    for _ in llm.stream("a", SamplingParams(ignore_eos=True, n=128)):
        break
    eventually(lambda: not engine.busy)
    assert engine.generated - before < 128 * 200
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0].text, prompts))
    assert texts == [result.text for result in llm.generate(prompts, GREEDY)]


def test_closing_leaves_no_thread_and_no_weights(tiny_llama, tmp_path):
    before = set(threading.enumerate())
    with LLM(tiny_llama, threads=3, max_num_seqs=1, kv_cache_dir=tmp_path) as llm:
        backend = weakref.ref(llm._runtime.engine.backend)
        llm.generate("a", json_schema={"type": "boolean"})
        stream = llm.stream("a", ENDLESS)
        next(stream)
    assert set(threading.enumerate()) <= before
    with pytest.raises(RequestError, match="closed"):
        list(stream)
    with pytest.raises(RequestError, match="closed"):
        llm.generate("a")
    gc.collect()
    assert backend() is None
    LLM(tiny_llama, backend="numpy").generate("a", GREEDY)  # and never closed
    assert set(threading.enumerate()) <= before


def test_a_program_may_end_in_mid_reply(tiny_llama):
    program = "from octavo import *; import sys; next(s:= LLM(sys.argv[1]).stream('a', SamplingParams(n=99)))"
    done = subprocess.run([sys.executable, "-c", program, tiny_llama], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_it_loads_no_web_framework(tiny_llama):
    program = """
import sys
from octavo import LLM, SamplingParams

brief = SamplingParams(max_tokens=2)
with LLM(sys.argv[1], backend="numpy") as llm:
    llm.generate("a", brief, logprobs=1, json_schema={"type": "boolean"})
    llm.chat([{"role": "user", "content": "a"}], brief)
    list(llm.stream("a", brief))
    llm.embed("a")
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", program, tiny_llama], text=True, timeout=120)
    packages = {module.partition(".")[0] for module in modules.split()}
    assert "octavo" in packages
    assert not packages & {"fastapi", "starlette", "sse_starlette", "uvicorn"}


def test_every_public_name_exists():
    assert all(getattr(octavo, name) for name in octavo.__all__)
    assert not hasattr(octavo, "Engine")


def test_a_models_notes_are_logged(tmp_path, caplog):
    LLM(write_gguf(tmp_path / "model.gguf", "embeddinggemma+bare"), backend="numpy").close()
    assert "lacks EmbeddingGemma's Dense modules" in caplog.text
