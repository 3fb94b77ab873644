"""What the page copies, and that every command and program among it runs."""

import json
import shutil
import subprocess
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from octavo.server.api.app import build_app
from octavo.server.api.transport.sockets import listen, local_url
from octavo.server.runtime.registry import Registry
from octavo.server.settings import HttpSettings
from tests.server.web.driving import button, fill, finish_copying, finished, pasted, send
from tests.support import tiny
from tests.support.servers import serving

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl on the PATH")

AWKWARD = "it's \"$HOME\" `id` \\n !! é🙂\n'''true"
EVERY_NUMBER = {
    "temperature": 0.9,
    "max_tokens": 40,
    "top_p": 0.95,
    "top_k": 20,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": -0.5,
    "frequency_penalty": 0.5,
    "seed": 1,
}
# JavaScript would reorder its keys and round its numbers. Python reads its words and escapes otherwise.
SCHEMA = r"""{"type": "object", "additionalProperties": false, "required": ["z", "10", "2"], "properties": {
  "z": {"const": null, "default": 9007199254740993}, "10": {"const": true, "default": 1.0},
  "2": {"enum": ["true", "a\/b"], "title": "\ud83d\ude42 \"}\\", "__proto__": []}}}"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("OCTAVO_API_KEY", "secret-key")
    monkeypatch.setenv("no_proxy", "*")


def shell(script):
    return subprocess.run(["sh"], input=script.encode(), capture_output=True, check=True).stdout.decode()


def in_order(text):
    """Reads JSON so that the order of keys and the spelling of numbers count."""
    return json.loads(text, object_pairs_hook=list, parse_float=str)


def copied_snippets(page, opener):
    snippets = {}
    for language in ("curl", "Python"):
        button(page, opener).last.click()
        page.get_by_role("radio", name=language).check()
        page.click("#copy-code")
        finish_copying(page)  # a refused copy falls back to a selection, which needs the dialog open
        page.keyboard.press("Escape")
        snippets[language] = pasted(page)
    return snippets


def printed(snippets, capsys):
    """Runs both snippets, and returns the text that both were given."""
    (choice,) = json.loads(shell(snippets["curl"]))["choices"]
    answer = choice["message"]["content"] if "message" in choice else choice["text"]
    exec(snippets["Python"], {})
    assert capsys.readouterr().out == answer + "\n"
    return answer


@contextmanager
def mounted(runtime, **settings):
    """Serves under /llm. Yields the address, and a list of the bodies that are posted to it."""
    octavo = build_app(Registry.of(runtime), HttpSettings(**settings))
    app = FastAPI(lifespan=lambda _: octavo.router.lifespan_context(octavo))
    bodies = []

    async def recording(scope, receive, respond):
        async def noted():
            message = await receive()
            bodies[-1] += message.get("body", b"")
            return message

        if scope["method"] == "POST":
            bodies.append(bytearray())
        await octavo(scope, noted if scope["method"] == "POST" else receive, respond)

    app.mount("/llm", recording)
    with listen("127.0.0.1", 0) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        url = local_url(listener, tls=False)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"{url}/llm", bodies
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_snippets_repeat_the_reply_with_every_setting_under_a_prefix_with_a_key(
    visit, tiny_runtime, capsys, mode
):
    with mounted(tiny_runtime, api_key=("secret-key",)) as (url, bodies):
        page = visit(url, failed_requests=True)
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#key-error")).to_have_text("The API key is wrong.")
        page.fill("#key", "secret-key")
        page.press("#key", "Enter")
        expect(page.locator("#draft")).to_be_focused()
        page.add_init_script("delete Navigator.prototype.clipboard")  # as over plain HTTP
        page.reload()

        fill(page, system="Be 'brief'")
        page.get_by_role("radio", name=mode).check()
        page.check("#shade")
        assert page.locator("#numbers input").count() == len(EVERY_NUMBER)
        fill(page, **EVERY_NUMBER, stop="'\\n", schema=SCHEMA)
        assert send(page, AWKWARD).items() >= EVERY_NUMBER.items()
        shown = finished(page).locator(".text :is(code, p)").text_content().removeprefix(AWKWARD)
        snippets = copied_snippets(page, "Copy as curl or Python")
        assert "secret-key" not in str(snippets)
        assert printed(snippets, capsys) == shown
        assert shown.index('"z"') < shown.index('"10"')

    by_page, by_curl, by_python = (
        {name: value for name, value in in_order(body) if not name.startswith("stream")} for body in bodies
    )
    assert by_page == by_curl == by_python
    assert dict(dict(by_page["response_format"])["json_schema"])["schema"] == in_order(SCHEMA)


def test_snippets_for_the_box_run_with_no_settings_and_with_a_huge_one(visit, actor, capsys):
    actor.backend.say("Hi")
    page = visit(actor.url)
    fill(page, temperature=0)
    assert printed(copied_snippets(page, "Code"), capsys) == "Hi"

    page.get_by_role("radio", name="Completion").check()
    actor.backend.say("1")
    fill(page, schema=json.dumps({"const": 1, "title": "$HOME \\ " * 16_000}))  # too long for an argument
    page.locator("#draft").evaluate("node => node.value = 'half \\ud83d'")
    button(page, "Code").click()
    snippets = {}
    for language in ("curl", "Python"):
        page.get_by_role("radio", name=language).check()
        snippets[language] = page.text_content("#snippet")
    assert printed(snippets, capsys) == "1"
    assert actor.backend.prompt == "half \ufffd"


@pytest.mark.parametrize(
    ("case", "labels", "field", "count"),
    [("bert", None, "data", 2), ("bert-classifier", None, "data", 1), ("bert-classifier", 1, "results", 2)],
)
def test_an_encoder_gets_a_command_that_works(visit, tmp_path, case, labels, field, count):
    tiny.write_model(tmp_path, case)
    if labels:
        shapes = tiny.families()[case]["shapes"]
        one_label = {name: [1, *shape[1:]] for name, shape in shapes.items() if name.startswith("classifier")}
        tiny.write_weights(tmp_path, shapes | one_label, "bert")
        tiny.edit_json(tmp_path / "config.json", id2label={"0": "score"}, label2id={"score": 0})
    with serving(tmp_path, backend="numpy") as server:
        page = visit(server.url, failed_requests=True)
        command = page.locator("#encoder pre").text_content()
        expect(page.locator("#draft")).to_be_hidden()
        assert len(json.loads(shell(command))[field]) == count


def test_copying_falls_back_when_it_is_refused_and_says_when_that_fails_too(visit, actor):
    actor.backend.say("**Hi**")
    page = visit(actor.url)
    fill(page, temperature=0)
    send(page, "Hello")
    copy = finished(page).locator(".actions button").nth(1)
    page.evaluate("() => { Clipboard.prototype.writeText = () => Promise.reject(new Error('Not allowed')) }")
    copy.click()
    expect(copy).to_have_text("Copied")
    expect(copy).to_be_focused()
    assert pasted(page) == "**Hi**"
    page.evaluate("() => { document.execCommand = () => false }")
    copy.click()
    expect(page.locator("#announcer")).to_have_text("Could not copy")
