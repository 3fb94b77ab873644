"""Attaching, pasting and dropping images."""

import io
from base64 import b64decode

from PIL import Image
from playwright.sync_api import expect

from tests.server.web.driving import button, fill, finished, send
from tests.support import pictures
from tests.support.image_files import in_base64, saved, url_of

WIDE = pictures.noise(31, 20)
TALL = pictures.noise(20, 45)
_GIVE_FILE = """([type, name, data]) => {
  const transfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  transfer.items.add(new File([bytes], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  const event = type === "paste" ? new ClipboardEvent(type, options) : new DragEvent(type, options);
  document.getElementById("draft").dispatchEvent(event);
}"""


def give(page, event, name, image):
    expect(page.locator("#draft")).to_be_visible()
    page.evaluate(_GIVE_FILE, [event, name, in_base64(image)])


def urls_in(message):
    return [part["image_url"]["url"] for part in message["content"] if part["type"] == "image_url"]


def test_images_go_with_their_message(seer, visit):
    page = visit(seer.url, failed_requests=True, viewport={"width": 1400, "height": 800})
    fill(page, max_tokens=8, temperature=0)
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files({"name": "wide.png", "mimeType": "image/png", "buffer": saved(WIDE)})
    give(page, "paste", "unwanted.png", WIDE)
    give(page, "drop", "<b>tall.png", TALL)
    button(page, "Remove unwanted.png").click()
    give(page, "drop", "notes.txt", b"Hello")
    expect(page.locator("#problem")).to_contain_text("notes.txt is not an image")

    send(page, "a" * 1000)  # which is too long, so all of it goes back in the box
    expect(page.locator("#problem")).to_contain_text("maximum context length")
    expect(page.locator("#attachments li")).to_have_count(2)
    (first,) = send(page, "hello")["messages"]
    assert urls_in(first) == [url_of(WIDE), url_of(TALL)]
    assert first["content"][-1] == {"type": "text", "text": "hello"}
    expect(finished(page).locator(".speed")).to_be_visible()
    expect(page.locator(".turn").get_by_role("img", name="<b>tall.png")).to_be_visible()
    expect(page.locator("#attachments")).to_be_hidden()

    give(page, "paste", "large.png", pictures.noise(3000, 150))
    earlier, _, alone = send(page, "")["messages"]
    assert earlier == first
    (url,) = urls_in(alone)
    scaled = Image.open(io.BytesIO(b64decode(url.partition(",")[2])))
    assert (scaled.format, scaled.size, len(alone["content"])) == ("JPEG", (2048, 102), 1)


def test_a_model_that_cannot_see_says_so(actor, visit):
    page = visit(actor.url)
    give(page, "drop", "wide.png", WIDE)
    expect(page.locator("#problem")).to_have_text("This model cannot see images.")
    expect(page.locator("#attach")).to_be_hidden()
