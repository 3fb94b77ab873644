"""`octavo batch`: its replies, the lines that it refuses, and resuming."""

import fcntl
import json
import logging
import os
import signal
import subprocess

import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from octavo.model.errors import BackendLost
from octavo.server.batch.lines import in_prefix_order, read_lines
from octavo.server.cli import app
from octavo.server.engine.core import Engine
from octavo.server.scheduling.budget import TokenBudget
from tests.support import tiny
from tests.support.adapters import write_adapter
from tests.support.servers import eventually, serving
from tests.support.terminal import OCTAVO


def completion(custom_id, prompt="Hello", **fields):
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, **fields}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def chat(custom_id, *texts, **fields):
    messages = [{"role": role, "content": text} for role, text in zip(("system", "user"), texts, strict=True)]
    body = {"messages": messages, "max_tokens": 3, "seed": 1, "logprobs": True, **fields}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def choices_of(results):
    return [(each["custom_id"], each["response"]["body"]["choices"]) for each in results]


class Batch:
    """The two files of a batch, and the command that runs it in this process."""

    def __init__(self, folder, model):
        self.source = folder / "in.jsonl"
        self.out = folder / "out.jsonl"
        self.arguments = ["batch", str(self.source), str(self.out), f"--model={model}", "--threads=1"]

    def write(self, *lines):
        self.source.write_text(
            "".join(f"{each if type(each) is str else json.dumps(each)}\n" for each in lines)
        )

    def invoke(self, *flags):
        return CliRunner().invoke(app, [*self.arguments, "--backend=numpy", *flags])

    def run(self, *flags):
        if error := self.invoke(*flags).exception:
            raise error
        return self.results()

    def results(self):
        return [json.loads(line) for line in self.out.read_text().splitlines()]

    def refusal(self, *flags):
        """The error of a run that must leave the output as it is."""
        before = self.out.read_bytes()
        error = str(self.invoke(*flags).exception)
        assert self.out.read_bytes() == before
        return error


@pytest.fixture
def batch(tmp_path, tiny_llama):
    yield Batch(tmp_path, tiny_llama)
    logging.getLogger("octavo.requests").setLevel(logging.NOTSET)


def test_each_line_gets_the_servers_reply_from_its_model(batch, tiny_llama, tmp_path):
    encoder = tiny.write_model(tmp_path / "encoder", "bert")
    embedding = {"custom_id": "c\u2028", "url": "/embeddings", "body": {"input": "a", "model": "encoder"}}
    lines = [completion("z", "b"), embedding, chat("a", "Be brief.", "Hi")]
    batch.write(*lines)
    results = batch.run(f"--model={encoder}")
    assert [(each["custom_id"], each["error"]) for each in results] == [(x["custom_id"], None) for x in lines]
    text, vectors, reply = (each["response"]["body"] for each in results)
    assert len(CreateEmbeddingResponse.model_validate(vectors).data[0].embedding) == 96
    assert vectors["model"] == "encoder"
    with serving(tiny_llama, backend="numpy") as server:
        expected = [server.http.post(line["url"], json=line["body"]).json() for line in lines[::2]]
    assert text["choices"] == expected[0]["choices"]
    assert ChatCompletion.model_validate(reply).choices[0].message.content
    assert reply["choices"][0]["message"] == expected[1]["choices"][0]["message"]


def test_a_bad_line_gets_its_error_and_harms_no_other(batch):
    faults = {
        "invalid_json_line": '{"custom_id": "cut',
        "missing_required_parameter": {"url": "/v1/completions", "body": {}},
        "duplicate_custom_id": completion("good"),
        "invalid_url": completion("url") | {"url": "/v1/images/generations"},
        "invalid_method": completion("method") | {"method": "GET"},
        "invalid_type": completion("body") | {"body": "Hello"},
        "streaming_unsupported": completion("stream", stream=True),
        "model_not_found": completion("model", model="gpt-4o"),
        "context_length_exceeded": completion("long", [5] * 300),
    }
    batch.write(completion("good"), "", *faults.values(), '{"custom_id": "cut', [1])
    good, *bad = batch.run()
    assert (good["error"], good["response"]["status_code"]) == (None, 200)
    codes = [*faults, "invalid_json_line", "invalid_json_line"]
    assert [(each["error"]["line"], each["error"]["code"]) for each in bad] == list(enumerate(codes, 3))
    assert (bad[7]["custom_id"], bad[7]["response"]["status_code"]) == ("model", 404)
    # A rerun keeps the success, and tries the failures again.
    kept, *retried = batch.run("--served-model-name=*")
    assert kept == good
    assert [each["custom_id"] for each in retried if each["error"] is None] == ["model"]
    assert len(retried) == len(bad)


@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n\n\ufeff"])
def test_a_file_as_people_save_it_has_the_same_requests(batch, ending):
    lines = [completion("é", "a\u2028b\x85"), completion(2)]
    batch.write(*lines)
    expected = [(line.digest, line.body) for line in read_lines(batch.source)]
    text = ending.join(json.dumps(line, ensure_ascii=False, separators=",:") for line in lines)
    batch.source.write_bytes(text.encode("utf-8-sig"))
    assert [(line.digest, line.body) for line in read_lines(batch.source)] == expected
    batch.source.write_bytes(text.encode("utf-16"))
    assert "not text in UTF-8" in str(batch.invoke().exception)
    batch.source.write_text(json.dumps(lines, indent=2))
    assert "is a JSON array" in str(batch.invoke().exception)


def test_lines_that_start_alike_run_together(batch):
    systems = ["a" * 100, "b" * 100, "c" * 100]
    batch.write(*(chat(n, systems[n % 3], "Hi") for n in range(6)))
    assert [line.custom_id for line in in_prefix_order(read_lines(batch.source))] == [0, 3, 1, 4, 2, 5]
    # This cache holds one prompt, so in the file's order no line would find its prefix.
    usages = [
        each["response"]["body"]["usage"] for each in batch.run("--max-num-seqs=1", "--kv-cache-tokens=160")
    ]
    assert [each["prompt_tokens_details"]["cached_tokens"] > 100 for each in usages] == [False] * 3 + [
        True
    ] * 3


def test_an_output_that_is_cut_anywhere_is_completed(batch):
    batch.write(*(completion(str(n), f"é{n}") for n in range(3)))
    whole = batch.run()
    first, second, third = batch.out.read_bytes().splitlines(keepends=True)
    for content, kept in [
        (third + first[:5], [2]),
        (first + second + third[:50], [0, 1]),
        (second + first[:-30] + bytes(40), [1]),
        (first + second[:-1], [0, 1]),
        (b"\xef\xbb\xbf" + third.replace(b"\n", b"\r\n\r\n") + first, [0, 2]),
    ]:
        batch.out.write_bytes(content)
        results = batch.run()
        assert choices_of(results) == choices_of(whole)
        assert [n for n in range(3) if results[n] == whole[n]] == kept  # a reply's id is new each time
    assert sorted(path.name for path in batch.out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_another_file_or_batch_is_never_overwritten(batch):
    batch.write(completion("a"))
    batch.run()
    assert "line 1 comes from another model, or from other settings" in batch.refusal("--quantization=q4_0")
    with batch.out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another octavo batch is writing" in batch.refusal()
    batch.write(completion("a", "Changed"))
    assert "line 1 answers a request that the input does not have" in batch.refusal()
    batch.out.write_text("My notes")
    assert "line 1 is not a result" in batch.refusal()
    batch.out.unlink()
    batch.out.symlink_to(batch.source)
    assert "is the input itself" in batch.refusal()


def test_an_adapter_that_was_trained_again_is_another_model(batch, tmp_path):
    weights = write_adapter(tmp_path / "adapter") / "adapter_model.safetensors"
    batch.write(completion("a"))
    first = batch.run(f"--lora={weights.parent}")
    (weights.parent / "notes.txt").touch()
    assert batch.run(f"--lora={weights.parent}/../adapter") == first
    save_file({name: 2 * each for name, each in load_file(weights).items()}, weights, {"format": "pt"})
    assert "comes from another model" in batch.refusal(f"--lora={weights.parent}")


def test_the_settings_of_models_on_demand_count_too(batch, tmp_path):
    batch.arguments.remove(next(each for each in batch.arguments if each.startswith("--model=")))
    tiny.write_model(tmp_path / "models" / "a")
    batch.write(completion("a"))
    assert batch.run(f"--models-dir={tmp_path}/models")[0]["error"] is None
    assert "from other settings" in batch.refusal(f"--models-dir={tmp_path}/models", "--quantization=q4_0")


def test_an_engine_that_is_lost_ends_the_run_and_blames_no_line(batch, monkeypatch):
    def fail(*_, **__):
        raise BackendLost("The device was lost.")

    batch.write(completion("a"), completion("b"))
    monkeypatch.setattr(Engine, "step", fail)
    assert "lost" in str(batch.invoke().exception)
    assert batch.results() == []


@pytest.mark.slow
def test_a_killed_run_goes_on_to_the_same_results(batch):
    schema = {"structured_outputs": {"regex": "[a-z]{60}"}}
    lines = [
        chat(str(n), "a" * (n % 7), str(n), max_tokens=60, **({} if n % 9 else schema)) for n in range(30)
    ]
    batch.write(*lines)
    command = [*OCTAVO, *batch.arguments, "--max-num-seqs=2"]
    with subprocess.Popen(command) as process:
        eventually(lambda: batch.out.exists() and batch.out.read_bytes().count(b"\n") >= 3)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    os.truncate(batch.out, batch.out.stat().st_size - 100)  # as if it had been writing
    *before, _ = batch.out.read_bytes().split(b"\n")
    assert 2 <= len(before) < len(lines)
    resumed = batch.run("--backend=cpu")
    assert set(before) < set(batch.out.read_bytes().split(b"\n"))
    batch.out.unlink()
    assert choices_of(resumed) == choices_of(batch.run("--backend=cpu"))
    assert [each["custom_id"] for each in resumed] == [line["custom_id"] for line in lines]


def test_prompts_are_not_cut_small_for_the_sake_of_streams(batch, monkeypatch):
    """At the made-up 128 tokens a second, a server would put 16 prompt tokens beside a decode."""
    budgets = []
    monkeypatch.setattr(TokenBudget, "record", lambda budget, *_: budgets.append(budget))
    batch.write(completion("a"))
    batch.run()
    assert min(budgets[0].prompt_tokens([0], 0), budgets[0].request_tokens(0)) > 100
