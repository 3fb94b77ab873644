"""`octavo chat --image`, and /image."""

import pytest

from tests.support import pictures
from tests.support.image_files import image_part, saved, user
from tests.support.terminal import in_terminal, run

pytestmark = pytest.mark.slow

WIDE = pictures.noise(31, 20)
GREEDY = ["--temperature=0", "--max-tokens=12"]


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "it's wide.jpg").write_bytes(saved(WIDE))
    return path


def test_an_image_goes_with_a_piped_message(seer, tiny_seer, path):
    prompts = [[user(image_part(WIDE), image_part(WIDE), "hello")], "hello"]
    expected, blind = (seer.chat(each).choices[0].message.content.strip() for each in prompts)
    arguments = ["chat", tiny_seer, "--backend=numpy", *GREEDY, "--image", path, "--image", path]
    status, output, _ = run(*arguments, sent=b"hello")
    assert (status, output.strip()) == (0, expected)
    assert expected != blind


def test_the_image_command(seer, path, monkeypatch):
    chats = []
    build = seer.runtime.request_builder.chat
    monkeypatch.setattr(
        seer.runtime.request_builder, "chat", lambda chat, *a, **k: chats.append(chat) or build(chat, *a, **k)
    )
    dropped = str(path).replace(" ", "\\ ").replace("'", "\\'")
    with in_terminal("chat", "--url", seer.url, "--no-history", *GREEDY, "--image", path) as terminal:
        terminal.type("/image -\r", until="no image")
        terminal.type("/image none.png\r", until="No such file")
        terminal.type(f"/image {__file__}\r", until="is not a PNG")
        terminal.type(f"/image {path}\r", until="1 image")
        terminal.type(f"/image {dropped} \r", until="2 images")
        terminal.type("hello\r", until="of them cached")
        terminal.type("and?\r", until="of them cached")
    assert [image.path for image in chats[1].images] == ["messages[0].content[0]", "messages[0].content[1]"]
    assert {image.url for image in chats[1].images} == {image_part(WIDE)["image_url"]["url"]}
