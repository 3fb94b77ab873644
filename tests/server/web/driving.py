"""What a user does on the page, in Playwright's terms."""

from playwright.sync_api import expect


def send(page, text):
    """Sends a text, and returns the request's body."""
    page.fill("#draft", text)
    with page.expect_request("**/v1/**") as request:
        page.press("#draft", "ControlOrMeta+Enter" if is_touch(page) else "Enter")
    return request.value.post_data_json


def is_touch(page):
    return page.evaluate("matchMedia('(pointer: coarse)').matches")


def finished(page):
    """Waits for the last reply to end, and returns it."""
    expect(page.locator("#send")).to_have_text("Send")
    return page.locator(".reply").last


def fill(page, **settings):
    for name, value in settings.items():
        page.fill(f"#{name}", str(value))


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def finish_copying(page):
    """Waits for the last copy, which ends some time after its click."""
    page.evaluate("window.lastCopy?.catch(() => {})")


def pasted(page):
    """Reads the clipboard, by pasting it into the box."""
    finish_copying(page)
    page.fill("#draft", "")
    page.press("#draft", "ControlOrMeta+v")
    return page.input_value("#draft")
