"""The page, driven in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from octavo.server.api.app import build_app
from octavo.server.api.sockets import listen, local_url
from octavo.server.settings import HttpSettings
from tests.support import tiny
from tests.support.scripted import scripted
from tests.support.servers import Turnstile, eventually, hosting, serving

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH")
expect.set_options(timeout=30_000)

AWKWARD = "it's \"$HOME\" `id` \\n !! é🙂\n'''true"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("scripted"), "thinks") as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens the page. Afterwards it must have asked for nothing outside `url`, and logged no error."""
    contexts, faults = [], []

    def opened(url, *, failed_requests=False, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()

        def logged(message):
            if message.type == "error" and not (failed_requests and "Failed to load" in message.text):
                faults.append(message.text)

        page.on("console", logged)
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert faults == []


def send(page, text):
    """Returns the body that was sent."""
    page.fill("#draft", text)
    with page.expect_request("**/v1/**") as request:
        page.press("#draft", "Enter")
    return request.value.post_data_json


def finished(page):
    expect(page.locator("#send")).to_have_text("Send")
    return page.locator(".reply").last


def fill(page, **settings):
    for name, value in settings.items():
        page.fill(f"#{name}", str(value))


def pasted(page):
    page.fill("#draft", "")
    page.press("#draft", "ControlOrMeta+v")
    return page.input_value("#draft")


def run(*command):
    environment = os.environ | {"OCTAVO_API_KEY": "secret-key", "no_proxy": "*"}
    return subprocess.run(command, env=environment, capture_output=True, check=True).stdout.decode()


def test_a_chat_with_its_speed_settings_and_cached_pages(visit, server):
    page = visit(server.url)
    fill(page, temperature=0, max_tokens=6)
    question = "A question that is long enough to fill a page"
    assert send(page, question) == {
        "model": server.model,
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": 6,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    answer = server.chat(question, max_tokens=6).choices[0].message.content
    expect(finished(page).locator(".text")).to_have_text(answer)
    expect(page.locator(".ending")).to_have_text("Cut off at Max tokens.")

    messages = send(page, "More")["messages"]
    assert [message["content"] for message in messages] == [question, answer, "More"]
    expect(finished(page).locator(".speed")).to_contain_text(re.compile(r"first[1-9]\d+ of \d+ prompt"))
    expect(page.locator("#map .cached").first).to_be_visible()

    fill(page, seed=3)
    with page.expect_request("**/v1/**") as again:
        page.get_by_role("button", name="Regenerate").click()
    assert (again.value.post_data_json["messages"], again.value.post_data_json["seed"]) == (messages, 3)
    finished(page)
    expect(page.locator(".turn")).to_have_count(2)

    page.click("#clear")
    schema = {"properties": {"ok": {"const": 1}}, "required": ["ok"], "type": "object"}
    fill(page, max_tokens="", schema=json.dumps(schema))
    assert len(send(page, "JSON")["messages"]) == 1
    assert json.loads(finished(page).locator("pre").text_content()) == {"ok": 1}


def test_chat_starts_cooler_unless_the_model_or_the_user_says(visit, server, tmp_path):
    page = visit(server.url)
    field = page.locator("#temperature")
    expect(field).to_have_value("0.7")
    fill(page, max_tokens=1)
    assert send(page, "Hello")["temperature"] == 0.7
    finished(page)
    page.check("[value=completion]")
    expect(field).to_have_value("")
    fill(page, temperature=0.2)
    page.check("[value=chat]")
    expect(field).to_have_value("0.2")

    (tiny.write_model(tmp_path) / "generation_config.json").write_text('{"temperature": 0.6}')
    with serving(tmp_path, backend="numpy") as stating:
        page = visit(stating.url)
        expect(page.locator("#temperature")).to_have_attribute("placeholder", "0.6")
        expect(page.locator("#temperature")).to_have_value("")
        page.close()


def test_the_live_panel_shows_a_crowd_sharing_pages(visit, server, monkeypatch):
    page = visit(server.url)
    with Turnstile(server.runtime, monkeypatch) as turnstile:
        page.click("#crowd")
        eventually(lambda: server.service.open_requests == 4)
        while server.service.bridge.load.running < 4:
            turnstile.let_through(1)
        expect(page.locator("#running")).to_have_text("4")
        expect(page.locator("#map .shared").first).to_be_visible()
        expect(page.locator("#map .used").first).to_be_visible()
    expect(page.locator("#crowd-result")).to_contain_text("256 tokens in")


@pytest.mark.parametrize("shaded", [False, True])
def test_model_text_never_becomes_html(visit, actor, shaded):
    html = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:alert(3)) &amp;"
    code = "</code></pre><b>🙂</b>\n```\n  **kept**"
    actor.backend.say(f"<think><i>hm</i></think>{html} **bold**\n\n````<u>html\n{code}\n````\nThe `<end>`")
    page = visit(actor.url)
    fill(page, temperature=0)
    page.set_checked("#shade", shaded)
    assert ("logprobs" in send(page, html)) == shaded
    reply = finished(page)
    assert reply.locator(".text p").all_text_contents() == [f"{html} bold", "The <end>"]
    assert reply.locator("pre").text_content() == code
    assert reply.locator("details p").text_content() == "<i>hm</i>"
    expect(page.locator("#transcript").locator("img, script, a, u, i, pre b")).to_have_count(0)
    reply.locator("figure button").click()
    expect(reply.locator("figure button")).to_have_text("Copied")
    assert pasted(page) == code


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_alternatives_by_keyboard_and_for_parts_of_a_character(visit, actor, mode):
    actor.backend.say("é🙂 the")
    page = visit(actor.url)
    fill(page, temperature=0)
    page.get_by_role("radio", name=mode).check()
    page.check("#shade")
    send(page, "🙂")
    assert finished(page).locator(".token").all_text_contents() == ["é", "🙂", " the"]
    assert page.locator(".token[tabindex]").count() == 0
    for chosen in (["\\xc3", "\\xa9"], ["\\xf0", "\\x9f", "\\x99", "\\x82"], ["·the"]):
        page.press(".text", "ArrowRight")
        expect(page.locator("#alternatives .chosen code")).to_have_text(chosen)
    expect(page.locator("#alternatives li")).to_have_count(5)
    page.keyboard.press("Escape")
    expect(page.locator("#alternatives")).to_be_hidden()


def test_a_stream_leaves_the_reader_in_place_and_can_be_stopped_or_fail(visit, actor, monkeypatch):
    actor.backend.say("x\n" * 500)
    page = visit(actor.url, viewport={"width": 900, "height": 400})
    page.get_by_role("button", name="Settings").click()
    fill(page, temperature=0)
    text, scroller = page.locator(".text").last, page.locator("#scroller")
    with Turnstile(actor.runtime, monkeypatch) as turnstile:
        send(page, "Go")
        turnstile.let_through(41)
        expect(text).to_have_text(re.compile(r"(x\s*){21}"))
        assert scroller.evaluate("node => node.scrollTop") > 0
        scroller.evaluate("node => node.scrollTop = 0")
        turnstile.let_through(20)
        expect(text).to_have_text(re.compile(r"(x\s*){31}"))
        assert scroller.evaluate("node => node.scrollTop") == 0

        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".ending")).to_have_text("Stopped.")
        eventually(lambda: actor.service.open_requests == 0)
        send(page, "Again")
        turnstile.let_through(5)
        expect(page.locator(".turn").nth(1).locator(".text")).to_contain_text("x")
        monkeypatch.setattr(actor.backend, "forward", None)
    expect(finished(page).locator(".error")).to_contain_text("The engine failed")
    expect(text).to_contain_text("x")


def test_a_stream_that_breaks_off_is_not_taken_for_a_whole_reply(visit, server):
    page, chunk = visit(server.url), {"choices": [{"delta": {"content": "Half"}}]}
    page.route(
        "**/v1/**", lambda route: route.fulfill(body=f": ping\n\ndata: {json.dumps(chunk)}\n\ndata: {{")
    )
    send(page, "Hello")
    expect(finished(page).locator(".text")).to_have_text("Half")
    expect(page.locator(".reply .error")).to_contain_text("The connection broke")


def test_typed_text_survives_every_refusal(visit, tiny_runtime):
    def refused(text, reason):
        page.fill("#draft", text)
        page.press("#draft", "Enter")
        expect(page.locator("#problem")).to_contain_text(reason)
        expect(page.locator("#draft")).to_have_value(text)
        expect(page.locator(".turn")).to_have_count(0)

    with hosting(tiny_runtime) as server:
        page = visit(server.url, failed_requests=True)
        refused("long " * 100, "maximum context length")
        for name, value, reason in [("top_p", 7, "top_p"), ("seed", "x", "Seed"), ("schema", "{", "JSON")]:
            fill(page, **{name: value})
            refused("Hello", reason)
            expect(page.locator("[aria-invalid=true]")).to_have_id(name)
            fill(page, **{name: ""})

        page.dispatch_event("#draft", "keydown", {"key": "Enter", "isComposing": True})
        page.press("#draft", "Shift+Enter")
        assert page.input_value("#draft") == "Hello\n"

        fill(page, temperature=0)
        send(page, "x" * 230)
        expect(finished(page)).to_contain_text("The context of 256 tokens is full.")
        page.click("#clear")
    refused("Anyone there?", "does not answer")
    expect(page.locator("#connection")).to_contain_text("Trying again")


@contextmanager
def mounted(runtime, **settings):
    octavo = build_app(runtime, HttpSettings(**settings))
    app = FastAPI(lifespan=lambda _: octavo.router.lifespan_context(octavo))
    app.mount("/llm", octavo)
    with listen("127.0.0.1", 0) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        url, thread = local_url(listener, tls=False), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"{url}/llm"
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl on the PATH")
@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_copied_snippets_repeat_the_reply_under_a_prefix_with_a_key(visit, tiny_runtime, mode):
    with mounted(tiny_runtime, api_key=("secret-key",)) as url:
        page = visit(url, failed_requests=True)
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        expect(page.locator("#key-error")).to_have_text("The API key is wrong.")
        page.fill("#key", "secret-key")
        page.press("#key", "Enter")
        expect(page.locator("#draft")).to_be_focused()
        page.add_init_script("delete Navigator.prototype.clipboard")  # as over plain HTTP
        page.reload()

        page.get_by_role("radio", name=mode).check()
        page.check("#shade")
        fill(page, seed=1, top_k=20, max_tokens=12, stop="'\\n")
        sent, snippets = send(page, AWKWARD), {}
        finished(page)
        for language in ("curl", "Python"):
            page.get_by_role("button", name="Copy as curl or Python").click()
            page.get_by_role("radio", name=language).check()
            page.click("#copy-code")
            page.keyboard.press("Escape")
            snippets[language] = pasted(page)
        assert "secret-key" not in str(snippets)

        arguments = run("sh", "-c", "curl() { printf '%s\\0' \"$@\"; }; " + snippets["curl"]).split("\0")
        assert json.loads(arguments[-2]) == {k: v for k, v in sent.items() if not k.startswith("stream")}
        (choice,) = json.loads(run("sh", "-c", snippets["curl"]))["choices"]
        answer = choice["message"]["content"] if mode == "Chat" else choice["text"]
        assert answer
        assert run(sys.executable, "-X", "utf8", "-c", snippets["Python"]) == answer + "\n"
        expect(page.locator(".pieces")).to_have_text(answer)


def test_a_phone_in_dark_mode(visit, actor):
    actor.backend.say(f"{'w' * 80}\n```\n{'w' * 80}\n```")
    page = visit(actor.url, viewport={"width": 340, "height": 700}, has_touch=True, is_mobile=True)
    body = page.locator("body")
    light = body.evaluate("node => getComputedStyle(node).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(body).not_to_have_css("background-color", light)

    for name, shown in [("Live", "#map"), ("Settings", "#schema")]:
        expect(page.locator(shown)).to_be_hidden()
        page.get_by_role("button", name=name).tap()
        expect(page.locator(shown)).to_be_visible()
    fill(page, temperature=0)
    page.get_by_role("button", name="Settings").tap()
    page.tap("#shade")
    page.fill("#draft", "Hello")
    page.tap("#send")
    finished(page).locator(".token").nth(18).tap()
    card = page.locator("#alternatives").bounding_box()
    assert 0 <= card["x"] <= 340 - card["width"]
    for selector in ("html", "main", "#scroller"):
        assert page.locator(selector).evaluate("node => node.scrollWidth") <= 340


def test_a_hidden_tab_does_not_poll(visit, server):
    page = visit(server.url)
    page.clock.install()
    expect(page.locator("#draft")).to_be_visible()
    set_hidden = """hidden => {
        const realFetch = fetch;
        window.polls = 0;
        window.fetch = (...given) => (polls++, realFetch(...given));
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    page.clock.run_for(3000)
    assert page.evaluate("polls") == 0
    with page.expect_request("**/stats"):
        page.evaluate(set_hidden, False)


def test_a_model_with_no_template_opens_in_completion_mode(visit, tmp_path):
    tiny.edit_json(tiny.write_model(tmp_path) / "tokenizer_config.json", chat_template=None)
    with serving(tmp_path, backend="numpy") as server:
        page = visit(server.url, failed_requests=True)
        expect(page.get_by_role("radio", name="Chat")).to_be_disabled()
        fill(page, temperature=0, max_tokens=4)
        assert send(page, "Once")["prompt"] == "Once"
        with page.expect_request("**/v1/completions") as request:
            finished(page).get_by_role("button", name="Continue").click()
        written = server.complete("Once", max_tokens=4).choices[0].text
        assert request.value.post_data_json["prompt"] == "Once" + written
        assert page.input_value("#draft") == "Once"


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl on the PATH")
def test_an_encoder_gets_a_command_that_works(visit, tmp_path):
    with serving(tiny.write_model(tmp_path, "bert"), backend="numpy") as server:
        page = visit(server.url, failed_requests=True)
        command = page.locator("#encoder pre").text_content()
        expect(page.locator("#draft")).to_be_hidden()
        assert len(json.loads(run("sh", "-c", command))["data"]) == 2
