"""A short visit in a second browser."""

import shutil

import pytest

from tests.server.web.firefox import launched

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FIREFOX, reason="there is no Firefox on the PATH")]

ENTER = "\ue007"
PASTE = "\ue009v\ue000"  # Control, v, and then every key is let go
REPLY = "## **Sums**\n\n| x**2 | <b> |\n|-|-|\n| 4 | 🙂 |\n\nPython היא שפת תכנות."


def test_a_shaded_chat_is_drawn_copied_and_its_settings_kept(actor, tmp_path):
    actor.backend.say(REPLY)
    with launched(FIREFOX, tmp_path) as firefox:

        def each(selector, value="node.textContent"):
            return firefox.evaluate(f"[...document.querySelectorAll('{selector}')].map(node => {value})")

        firefox.command("Navigate", url=actor.url)
        firefox.click("#workspace:not([hidden]) #shade")
        firefox.type("#top_k", "1")
        firefox.type("#draft", f"Hello{ENTER}")
        firefox.find(".reply footer")
        assert each(".text h2 strong") == ["Sums"]
        assert each(".text :is(th, td)") == ["x**2", "<b>", "4", "🙂"]
        assert each(".text > p", "getComputedStyle(node).direction") == ["rtl"]
        firefox.click("td .token")
        assert each("#alternatives .chosen code") == ["4"]

        firefox.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP
        firefox.click(".actions button:nth-child(2)")
        assert each(".actions button:nth-child(2)") == ["Copied"]
        firefox.type("#draft", PASTE)
        firefox.command("Refresh")
        firefox.find("#workspace:not([hidden])")
        assert each("#draft, #top_k", "node.value") == [REPLY, "1"]
