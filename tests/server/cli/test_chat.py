"""`octavo chat` and `octavo complete`, in a terminal and in pipes."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, nullcontext

import psutil
import pytest

from tests.support import tiny
from tests.support.scripted import scripted
from tests.support.servers import Turnstile, eventually, serving_several
from tests.support.terminal import OCTAVO, in_terminal, run, spawned

SPEED = "of them cached"
GREEDY = ["--temperature=0", "--max-tokens=12"]


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("actor")) as server:
        yield server


def said(prompt):
    """The messages of a ChatML prompt."""
    return [
        tuple(turn.split("\n", 1)) for turn in prompt.replace("<|im_start|>", "").split("<|im_end|>\n")[:-1]
    ]


def test_editing_history_and_commands(actor, tmp_path):
    actor.backend.say("Fine.\x1b]0;a title\x07")
    command = ["chat", "--url", actor.url, "--system=Be brief.", "--temperature=0"]
    with in_terminal(*command, XDG_STATE_HOME=str(tmp_path)) as terminal:
        terminal.type("ello\x01H\r", until=SPEED)  # Ctrl-A
        terminal.type("\x1b[200~two\rlines\x1b[201~\x1b\r/three\r", until=SPEED)  # a paste, and Alt-Enter
        reply = ("assistant", "Fine.\x1b]0;a title\x07")
        first = [("system", "Be brief."), ("user", "Hello")]
        assert said(actor.backend.prompt) == [*first, reply, ("user", "two\nlines\n/three")]
        terminal.type("/undo\r", until="forgotten")
        terminal.type("/retry\r", until=SPEED)
        assert said(actor.backend.prompt) == first
        terminal.type("/set top_p 7\r", until="must be from 0 to 1")
        terminal.type("/sistem\r", until="is no command")
        terminal.type("/set max_tokens 2\r", until="max_tokens 2,")
        terminal.type("/system -\r", until="no system prompt")
        terminal.type("/clear\r", until="new conversation")
        terminal.type("/etc/hosts, café\r", until="cut short")
        terminal.type("\x04")
        assert terminal.exit_status() == 0
    assert r"Fine.\x1b]0;a title\x07" in terminal.raw
    assert "\x07" not in terminal.raw
    assert (tmp_path / "octavo/history").stat().st_mode & 0o777 == 0o600

    with in_terminal(*command, XDG_STATE_HOME=str(tmp_path)) as terminal:
        terminal.type("\x1b[A", until="café")
        terminal.process.send("\r")
        terminal.wait_for(SPEED)
    assert said(actor.backend.prompt)[-1] == ("user", "/etc/hosts, café")


def test_ctrl_c_stops_the_servers_work_and_keeps_what_was_said(actor, monkeypatch):
    actor.backend.say("abcdefgh" * 50)
    with in_terminal("chat", "--url", actor.url, "--no-history", "--temperature=0") as terminal:
        with Turnstile(actor.runtime, monkeypatch) as turnstile:
            terminal.type("Go\r", until="Go")
            turnstile.let_through(3)
            terminal.wait_for("abc")
            terminal.process.sendintr()
            terminal.wait_for("Stopped.")
            assert "3 characters in" in terminal.text
            eventually(lambda: actor.service.open_requests == 0)
        terminal.type("More\r", until=SPEED)
    assert said(actor.backend.prompt) == [("user", "Go"), ("assistant", "abc"), ("user", "More")]


@contextmanager
def in_mid_reply(terminal, actor, monkeypatch):
    actor.backend.say("abcdefgh")
    with Turnstile(actor.runtime, monkeypatch) as turnstile:
        terminal.type("Go\r", until="Go")
        turnstile.let_through(3)
        terminal.wait_for("abc")
        yield


def marks_pastes(terminal):
    return terminal.text and terminal.raw.rfind("\x1b[?2004h") > terminal.raw.rfind("\x1b[?2004l")


def test_keys_typed_during_a_reply_wait_for_the_next_prompt(actor, monkeypatch):
    with in_terminal("chat", "--url", actor.url, "--no-history", "--temperature=0") as terminal:
        with in_mid_reply(terminal, actor, monkeypatch):
            assert marks_pastes(terminal)
            terminal.process.send("\x1b[200~a\rb\x1b[201~\x1b\rc\r\x04")  # a paste, Alt-Enter, Enter, Ctrl-D
        assert terminal.exit_status() == 0
        assert "\nabcdefgh\n" in terminal.text
    assert said(actor.backend.prompt)[-1] == ("user", "a\nb\nc")


@pytest.fixture
def job(actor):
    """A chat under a shell that, unlike bash, never repairs the terminal."""
    if not shutil.which("dash"):
        pytest.skip("there is no dash")
    with spawned("dash", PS1="shell: ") as terminal:
        terminal.wait_for("shell:")
        command = [*OCTAVO, "chat", "--url", actor.url, "--no-history", "--temperature=0"]
        terminal.process.sendline(f"ulimit -c 0; {shlex.join(command)}")
        eventually(lambda: terminal.text.endswith("\n>"))
        yield terminal


def assert_given_back(terminal):
    eventually(lambda: terminal.text.endswith("shell:"))
    assert terminal.process.getecho()
    assert not marks_pastes(terminal)


def test_ctrl_z_lends_the_terminal_to_the_shell(job, actor, monkeypatch):
    with in_mid_reply(job, actor, monkeypatch):
        job.process.send("\x1a")
        assert_given_back(job)
        job.process.sendline("fg")
        eventually(lambda: not job.process.getecho())
    job.type("\x1a")
    assert_given_back(job)
    job.process.sendline("fg")
    job.type("\x04")
    assert_given_back(job)


@pytest.mark.parametrize("is_replying", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGQUIT])
def test_a_signal_leaves_the_terminal_as_it_was(job, actor, monkeypatch, number, is_replying):
    with in_mid_reply(job, actor, monkeypatch) if is_replying else nullcontext():
        (chat,) = psutil.Process(job.process.pid).children()
        chat.send_signal(number)
        assert_given_back(job)


def test_in_process_it_outlives_ctrl_c_and_a_full_context(tiny_llama, tmp_path):
    model = tiny.write_model(tmp_path / "endless")
    tiny.edit_json(model / "config.json", max_position_embeddings=60_000)
    endless = [
        "--top-k=1",
        "--backend=numpy",
        "--no-history",
        '--json-schema={"type":"string","minLength":50000}',
    ]
    with in_terminal("chat", model, *endless) as terminal:
        terminal.type("Go\r", until='"')
        terminal.process.sendintr()
        terminal.wait_for("Stopped.")
        terminal.type("\x03", until="/exit leaves")
        terminal.type("/set max_tokens 3\r", until="max_tokens 3,")
        terminal.type("Again\r", until="3 tokens")
        terminal.type("/exit\r")
        assert terminal.exit_status() == 0
    assert "Loading" in terminal.raw
    with in_terminal("chat", tiny_llama, "--backend=numpy", "--no-history", "--max-model-len=48") as terminal:
        terminal.type("x" * 60 + "\r", until="/clear starts anew")
        terminal.type("x\r", until=SPEED)


def test_pipes_get_the_text_and_nothing_else(server, tiny_llama):
    completion = server.complete("Once\n", max_tokens=12).choices[0].text
    answer = server.chat("Hello").choices[0].message.content
    assert run("complete", "Once\n", "--url", server.url, *GREEDY) == (0, completion, "")
    assert run("complete", "-m", tiny_llama, *GREEDY, sent=b"Once\n") == (0, completion, "")
    assert run("chat", "--url", server.url, *GREEDY, sent=b"Hello\n")[:2] == (0, answer + "\n")
    schema = {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "type": "object"}
    _, text, _ = run("complete", "a", "--url", server.url, "--json-schema", json.dumps(schema), "--seed=1")
    assert json.loads(text)["a"] in (1, 2)


def test_a_schema_may_come_through_a_pipe(server):
    """Which can be read only once."""
    command = ["complete", "a", "--url", server.url, "--json-schema=/dev/stdin"]
    assert run(*command, sent=b'{"const": "yes"}') == (0, '"yes"', "")


@pytest.mark.parametrize(
    ("arguments", "sent", "cause"),
    [
        (["--url=URL"], b"caf\xe9", "the prompt is not UTF-8: byte 3"),
        (["--url=URL", "--threads=1"], b"a", "--threads is the server's to set"),
        (["--url=URL", "--model=other"], b"a", "answered 404: The model 'other' is not served here"),
        (["--url=URL"], b"x" * 300, "maximum context length"),
        (["--url=URL"], b"", "give a prompt"),
        (["--url=CLOSED"], b"a", "cannot reach"),
        (["--json-schema=absent.json"], b"a", "--json-schema must be a JSON object"),
    ],
)
def test_a_failure_is_one_line(server, arguments, sent, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = {"--url=URL": server.url, "--url=CLOSED": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        status, out, error = run(
            "complete", *(f"--url={urls[a]}" if a in urls else a for a in arguments), sent=sent
        )
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert cause in error


def test_only_the_clients_key_is_sent(tmp_path):
    with scripted(tmp_path, api_key=("secret",)) as server:
        server.backend.say("Yes")
        assert "needs a key" in run("complete", "a", "--url", server.url, OCTAVO_API_KEY="secret")[2]
        assert run("complete", "a", "--url", server.url, *GREEDY, OCTAVO_CLIENT_API_KEY="secret") == (
            0,
            "Yes",
            "",
        )


@pytest.mark.parametrize(
    ("arguments", "sent", "cause"),
    [
        (["Why is the sky blue?"], b"a", "and no message"),
        (["./one", "--model=./other"], b"a", "give one model"),
        (["./absent"], b"\n", "holds no message"),
    ],
)
def test_chat_refuses_before_it_loads(arguments, sent, cause):
    status, out, error = run("chat", *arguments, sent=sent)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert cause in error


def test_awkward_standard_streams(actor):
    actor.backend.say("é🙂")
    arguments = ["complete", "--url", actor.url, *GREEDY]
    assert run(*arguments, "a", PYTHONIOENCODING="ascii") == (0, "é🙂", "")
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    for ending, cause in [("<&-", b"give a prompt"), ("a 1</dev/null", b"Bad file descriptor")]:
        command = ["sh", "-c", f'"$@" {ending}', "sh", *OCTAVO, *arguments]
        done = subprocess.run(command, capture_output=True, env=buffered, timeout=120)
        assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
        assert cause in done.stderr


def test_model_lists_and_switches_a_servers_models(tmp_path):
    cases = {"embedder": "bert", "first": "llama", "second": "qwen3"}
    models = [tiny.write_model(tmp_path / name, case) for name, case in cases.items()]
    with serving_several(*models) as server:
        with in_terminal("chat", "--url", server.url, "--no-history", *GREEDY) as terminal:
            terminal.type("/model\r", until="Talking to first. /model NAME takes:\n  first\n  second\n\n")
            terminal.type("/model absent\r", until="is not served here")
            terminal.type("/model embedder\r", until="cannot chat")
            terminal.type("/model second\r", until="Talking to second")
            terminal.type("Hello\r", until=SPEED)
        counts = [model.counts()["prompt_tokens"] for model in server.service.registry.listed]
    assert list(map(bool, counts)) == [False, False, True]


def test_model_switches_in_this_process_or_keeps_the_one_that_works(tiny_llama, tmp_path):
    other = tiny.write_model(tmp_path / "other", "qwen3")
    short = tiny.write_model(tmp_path / "short")
    tiny.edit_json(short / "config.json", max_position_embeddings=64)
    flags = ["--backend=numpy", "--max-model-len=200", "--no-history", *GREEDY]
    with in_terminal("chat", tiny_llama, *flags, HF_HUB_CACHE=str(tmp_path / "cache")) as terminal:
        terminal.type("/model ./absent\r", until="no such file")
        terminal.type(f"/model {short}\r", until="exceeds the model's context")
        terminal.type("Hello\r", until=SPEED)
        terminal.type(f"/model {other}\r", until="Talking to other")
        terminal.type("/model\r", until=f"takes:\n  {tiny_llama}")
        terminal.type("More\r", until=SPEED)
