"""The page's controls: sending, stopping, settings and the live panel, on a desktop and on a phone."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.server.web.driving import button, fill, finished, pasted, send
from tests.support import tiny
from tests.support.servers import Turnstile, eventually, hosting, serving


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
    finished(page)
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
        while server.async_engine.load.running < 4:
            turnstile.let_through(1)
        expect(page.locator("#running")).to_have_text("4")
        expect(page.locator("#map .shared").first).to_be_visible()
        expect(page.locator("#map .used").first).to_be_visible()
    expect(page.locator("#crowd-result")).to_contain_text("256 tokens in")


def test_a_stream_leaves_the_reader_in_place_and_can_be_stopped_or_fail(visit, actor, monkeypatch):
    actor.backend.say("x\n" * 500)
    page = visit(actor.url, viewport={"width": 900, "height": 400})
    page.get_by_role("button", name="Settings").click()
    fill(page, temperature=0)
    text = page.locator(".text").last
    scroller = page.locator("#scroller")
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
    page = visit(server.url)
    chunk = {"choices": [{"delta": {"content": "Half"}}]}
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


def test_the_report_of_an_outage_goes_when_the_server_is_back(visit, actor):
    page = visit(actor.url, failed_requests=True)
    expect(page.locator("#draft")).to_be_visible()
    page.route("**/*", lambda route: route.abort("connectionrefused"))
    send(page, "Hello")
    page.click("#crowd")
    reports = page.get_by_text("does not answer")
    expect(reports).to_have_count(3)
    page.unroute("**/*")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # which polls at once
    expect(reports).to_have_count(0)
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator("#draft")).to_have_value("Hello")

    page.route("**/v1/**", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    send(page, "Hello")
    expect(page.locator("#problem")).to_have_text("The request did not get through. Send it again.")


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_a_double_click_or_a_late_stop_sends_nothing_more(visit, actor, monkeypatch, mode):
    actor.backend.say("Done")
    page = visit(actor.url)
    page.get_by_role("radio", name=mode).check()
    fill(page, temperature=0, draft="Go")
    # Time passes only when the test says so.
    page.evaluate("""() => {
        const realFetch = fetch;
        Object.assign(window, { now: 0, posts: 0 });
        performance.now = () => now;
        window.fetch = (url, options) => ((posts += options.method === "POST"), realFetch(url, options));
    }""")

    def expect_whole_after(posts):
        assert page.evaluate("posts") == posts
        expect(finished(page).locator(".text")).to_contain_text("Done")
        expect(page.locator(".ending").last).to_be_hidden()

    with Turnstile(actor.runtime, monkeypatch):
        page.dblclick("#send")
        fill(page, draft="Next")
    expect_whole_after(1)

    page.click("#send")  # aimed at Stop, a moment too late
    expect_whole_after(1)
    page.evaluate("now += 1000")
    page.dispatch_event("#draft", "keydown", {"key": "Enter", "repeat": True})
    expect_whole_after(1)
    expect(page.locator("#draft")).to_have_value("Next")

    with Turnstile(actor.runtime, monkeypatch):
        page.click("#send")
        fill(page, draft="Last")
        page.hover("#send")
        page.mouse.down()  # on Stop, which is Send again by the time that it is let go
    finished(page)
    page.evaluate("now += 1000")
    page.mouse.up()
    expect_whole_after(2)

    button(page, "Regenerate").last.hover()
    for count in (1, 2):  # a double click, between whose halves the reply ends
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect_whole_after(3)
    fill(page, draft="Edited at once")
    page.click("#send")
    expect_whole_after(4)


def test_a_continued_completion_stays_whole_on_screen_and_is_copied_whole(visit, actor):
    page = visit(actor.url)
    page.get_by_role("radio", name="Completion").check()
    page.check("#shade")
    fill(page, temperature=0)
    actor.backend.say(" up")
    send(page, "🙂 Once")
    for action, piece in [("Continue", "on"), ("Continue", " me"), ("Regenerate", " us")]:
        finished(page)
        actor.backend.say(piece)
        button(page, action).click()
        expect(page.locator(".text")).to_contain_text(piece)
    assert actor.backend.prompt == "🙂 Once upon"
    button(finished(page), "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert pasted(page) == page.text_content(".text") == "🙂 Once upon us"
    assert page.text_content(".lead") == "🙂 Once"
    assert page.locator(".token").all_text_contents() == list(" upon us")


def test_a_schema_that_cannot_be_what_was_meant_gets_a_hint(visit, actor):
    page = visit(actor.url)
    hint = page.locator("#schema-hint")
    button(page, "Example").click()
    expect(hint).to_be_hidden()
    for schema, words in [
        ({"name": "Ada", "age": 36}, "constrains nothing"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"enum": [{"b": 1}], "x-note": ""}}}, ""),
        ({"title": "A book", "description": "Long"}, "constrains nothing"),
        ({"name": "book", "schema": {"type": "object"}}, 'inside "schema"'),
        ({"type": "object", "properties": {"schema": {"type": "string"}}}, ""),
        ({"properties": {"a": {"type": "string"}}}, 'no "type"'),
        ({"type": "object", "name": "string"}, '"name" is not a keyword'),
        ({"type": "array", "items": {"properties": {"a": {"typ": "string"}}}}, '"typ" is not a keyword'),
    ]:
        fill(page, schema=json.dumps(schema))
        assert (hint.is_visible(), words in hint.text_content()) == (bool(words), True), schema


def test_a_reload_keeps_the_settings_and_both_drafts(visit, actor):
    actor.backend.say("Hi")
    page = visit(actor.url)
    shared = {"temperature": "0", "seed": "5", "stop": "x\ny"}
    chat = {"system": "Be brief", "max_tokens": "7", "draft": "A\nquestion 🙂"}
    completion = {"max_tokens": "", "draft": "Once"}
    fill(page, **shared, **chat)
    page.get_by_role("radio", name="Completion").check()
    fill(page, **completion)
    page.check("#shade")
    button(page, "Example").click()
    shared["schema"] = page.input_value("#schema")

    page.reload()
    expect(page.get_by_role("radio", name="Completion")).to_be_checked()
    expect(page.locator("#shade")).to_be_checked()
    for mode, own in [("Completion", completion), ("Chat", chat)]:
        page.get_by_role("radio", name=mode).check()
        assert {name: page.input_value(f"#{name}") for name in shared | own} == shared | own

    send(page, "Sent, and so no longer a draft")
    finished(page)
    page.reload()
    expect(page.locator("#draft")).to_be_visible()
    expect(page.locator("#draft")).to_have_value("")

    page.add_init_script("Object.defineProperty(window, 'sessionStorage', {get() { throw new Error('No') }})")
    page.reload()
    fill(page, temperature=0)
    assert "seed" not in send(page, "Where storage is blocked")
    expect(finished(page).locator(".text")).to_have_text("Hi")


def test_a_phone_has_room_for_the_end_of_the_reply_either_way_up(visit, actor, monkeypatch):
    actor.backend.say("\nx" * 30)
    page = visit(actor.url, viewport={"width": 375, "height": 600}, has_touch=True, is_mobile=True)
    page.get_by_role("radio", name="Completion").tap()
    button(page, "Settings").tap()
    fill(page, temperature=0)
    button(page, "Settings").tap()
    fill(page, draft="A long prompt\n" * 20)
    page.evaluate("() => { performance.now = () => 0 }")  # so that two taps are always a double tap
    with Turnstile(actor.runtime, monkeypatch):
        page.tap("#send")
        page.tap("#send")
        button(page, "Live").tap()  # which covers the reply while it is written
    expect(finished(page).locator(".speed")).to_contain_text("tokens")
    button(page, "Live").tap()

    for width, height in [(375, 600), (844, 340), (568, 280), (375, 600)]:
        page.set_viewport_size({"width": width, "height": height})
        for control in ("#send", "#clear", "#shade", "[value=chat]", "[aria-controls=settings]", ".actions"):
            expect(page.locator(control)).to_be_in_viewport(ratio=0.99)
        room = page.locator("#scroller").bounding_box()
        assert (room["width"], room["height"] > 0.6 * height) == (width, True)


def test_a_phone_in_dark_mode(visit, actor):
    actor.backend.say(f"{'w' * 80}\n```\n{'w' * 80}\n```\n|{'w' * 80}|\n|-|")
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
