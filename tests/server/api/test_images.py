"""Images on every route, with a small random model that sees."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from PIL import ImageFile

import octavo
from octavo.server.errors import SettingsError
from octavo.server.settings import EngineSettings
from tests.support import pictures
from tests.support.anthropic_client import client_of
from tests.support.image_files import image_host, image_part, in_base64, ok, png, saved, url_of, user
from tests.support.servers import eventually, serving

CHAT = "/v1/chat/completions"
WIDE = pictures.noise(31, 20)
TALL = pictures.noise(20, 45)
QUESTION = [user(image_part(WIDE), "and", image_part(TALL))]
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def block(image):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/gif", "data": in_base64(image)},
    }


def item(image, **fields):
    return {"type": "input_image", "image_url": url_of(image), **fields}


def answer(server, messages, **fields):
    """Returns what tells one reply from another."""
    reply = server.chat(messages, seed=0, temperature=1, logprobs=True, **fields)
    return reply.usage.prompt_tokens, [each.token for each in reply.choices[0].logprobs.content]


def prompt(server, route=CHAT, **body):
    response = server.http.post(f"{route}/render", json=body)
    assert response.status_code == 200, response.text
    return server.runtime.model.tokenizer.decode(response.json()["token_ids"])


def test_every_protocol_gives_the_same_reply(seer):
    reply = seer.chat(QUESTION)
    expected = (reply.choices[0].message.content, reply.usage.prompt_tokens)
    turned = [user(image_part(WIDE.rotate(180)), "and", image_part(TALL.rotate(180)))]
    assert seer.chat(turned).choices[0].message.content != expected[0]
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in seer.chat(QUESTION, stream=True))
        == expected[0]
    )

    items = [user(item(WIDE), {"type": "input_text", "text": "and"}, item(TALL))]
    response = seer.client.responses.create(
        model=seer.model, input=items, temperature=0, max_output_tokens=12
    )
    assert (response.output_text, response.usage.input_tokens) == expected

    turns = [user(block(WIDE), "and", block(TALL))]
    with client_of(seer) as client:
        fields = {"model": seer.model, "messages": turns}
        message = client.messages.create(**fields, max_tokens=12, extra_body={"temperature": 0})
        assert (message.content[0].text, client.messages.count_tokens(**fields).input_tokens) == expected
    assert seer.http.post("/tokenize", json={"messages": QUESTION}).json()["count"] == expected[1]
    assert (
        seer.http.post("/v1/responses/input_tokens", json={"input": items}).json()["input_tokens"]
        == expected[1]
    )


def test_other_spellings_of_an_image(seer):
    expected = answer(seer, [user(image_part(WIDE), "hello")])
    url = url_of(WIDE)
    for part in (
        {"type": "image_url", "image_url": url},
        image_part(saved(WIDE, "WEBP", lossless=True), detail=None),
        {"type": "image", "url": url},
        {"type": "image", "data": in_base64(WIDE), "mimeType": "image/png"},
        block(WIDE),
        item(WIDE, detail="high"),
    ):
        assert answer(seer, [user(part, "hello")]) == expected
    assert answer(seer, [{"role": "user", "content": "hello", "images": [in_base64(WIDE)]}]) == expected


def test_an_image_in_a_tools_result(seer):
    result = {"role": "tool", "tool_call_id": "c", "content": user("Seen:", image_part(WIDE))["content"]}
    expected = prompt(seer, messages=[user("Go"), {"role": "assistant", "tool_calls": [CALL]}, result])
    assert f"Seen:{seer.runtime.model.vision.layout(*WIDE.size).text}<|im_end|>" in expected

    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": user("Seen:", item(WIDE))["content"]}
    assert prompt(seer, "/v1/responses", input=[user("Go"), call, output]) == expected

    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    given = {"type": "tool_result", "tool_use_id": "c", "content": user("Seen:", block(WIDE))["content"]}
    assert prompt(seer, "/v1/messages", messages=[user("Go"), use, user(given)]) == expected


def test_a_stored_response_keeps_its_images(seer):
    output = {"type": "function_call_output", "call_id": "c", "output": [item(TALL, detail="low")]}
    first = [user(item(WIDE, detail="low")), output]
    stored = seer.client.responses.create(model=seer.model, input=first, max_output_tokens=1)
    message, result = seer.client.responses.input_items.list(stored.id, order="asc").data
    assert (message.content[0].image_url, result.output[0].image_url) == (url_of(WIDE), url_of(TALL))
    later = prompt(seer, "/v1/responses", previous_response_id=stored.id, input="And?")
    assert later.startswith(prompt(seer, "/v1/responses", input=first))


def test_low_detail_and_text_that_spells_image_tokens(seer):
    tokenizer = seer.runtime.model.tokenizer

    def image_tokens(*parts):
        tokens = seer.http.post("/tokenize", json={"messages": [user(*parts)]}).json()["tokens"]
        return tokens.count(tokenizer.added_token_id("<image>"))

    assert image_tokens(image_part(WIDE)) == (3 * 2 + 1) * 4
    assert image_tokens("<image>", image_part(WIDE, detail="low"), "<image>") == 4
    assert seer.chat([user("<image>", image_part(WIDE), "<image>")]).usage.completion_tokens
    assert seer.chat("<image>").usage.completion_tokens


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (image_part(saved(WIDE)[:-200]), "damaged"),
        (image_part(b"%PDF-1.7"), "is a PDF"),
        (image_part(png(50_000, 50_000)), "--max-image-pixels"),
        (image_part("http://127.0.0.1:1/a.png"), "--allowed-media-domains"),
        (image_part(__file__), "reads no files"),
        (image_part(WIDE, detail="lowest"), "detail must be"),
        ({"type": "input_image", "file_id": "file-1"}, "no URL"),
        ({"type": "image_url", "image_url": 7}, "no URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(seer, part, words):
    messages = [user("Hello"), user(image_part(WIDE), "and", part)]
    for route, field in ((CHAT, "messages"), ("/v1/responses", "input")):
        error = seer.refusal(route, **{field: messages}, stream=True)
        assert error.param == f"{field}[1].content[2]"
        assert error.message.startswith(error.param) and words in error.message


def test_anthropics_route_names_a_bad_image_in_a_result(seer):
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(WIDE), block(b"no")]}
    response = seer.http.post("/v1/messages", json={"messages": [user(result)], "max_tokens": 1})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("messages[0].content[0].content[1]: ")


def test_limits_come_before_decoding(seer, monkeypatch):
    fresh = image_part(pictures.noise(40, 41))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    assert "--max-images" in seer.refusal(CHAT, messages=[user(*[fresh] * 101)]).message
    error = seer.refusal(CHAT, messages=[user(*[fresh] * 100)])
    assert error.code == "context_length_exceeded" and "--image-max-tokens" in error.message
    assert seer.refusal(CHAT, messages=[user(fresh, "a" * 1000)]).code == "context_length_exceeded"
    assert "only a user's" in seer.refusal(CHAT, messages=[user(fresh) | {"role": "system"}]).message


def test_an_image_is_refused_if_decoding_it_would_take_the_last_of_the_memory(seer, monkeypatch):
    def no_memory(_):
        raise MemoryError

    large = [user(image_part(png(8000, 8000)))]
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500_000_000))
        assert "too little free memory" in seer.refusal(CHAT, messages=large).message
        assert seer.chat([user(image_part(pictures.noise(40, 42)))], max_tokens=1).usage.completion_tokens
    monkeypatch.setattr(ImageFile.ImageFile, "load", no_memory)
    assert seer.refusal(CHAT, messages=[user(image_part(pictures.noise(40, 43)))]).code == "image_too_large"


def test_a_slow_host_holds_up_no_text(tiny_seer):
    may_answer = threading.Event()

    def late():
        may_answer.wait(60)
        yield ok(saved(WIDE))

    with (
        image_host() as host,
        serving(tiny_seer, backend="numpy", allowed_media_domains=(host.name,), image_max_tokens=4) as server,
        ThreadPoolExecutor(17) as clients,
    ):
        host.replies["/a.png"] = late
        fetched = [user(image_part(f"{host.url}/a.png"))]
        replies = [clients.submit(server.chat, fetched, max_tokens=1) for _ in range(17)]
        eventually(lambda: server.service.open_requests == 17 and len(host.asked) >= 8)
        assert server.chat("Hello").usage.completion_tokens
        assert not any(reply.done() for reply in replies)
        may_answer.set()
        low = server.chat([user(image_part(WIDE, detail="low"))], max_tokens=1)
        assert {reply.result().usage.prompt_tokens for reply in replies} == {low.usage.prompt_tokens}


def test_with_no_vision_a_user_is_refused_and_a_tool_gets_a_note(tiny_seer):
    with serving(tiny_seer, backend="numpy", no_vision=True) as server:
        assert "--no-vision" in server.refusal(CHAT, messages=QUESTION).message
        assert server.http.get("/stats").json()["model"]["vision"] is False
        output = {"type": "function_call_output", "call_id": "c", "output": [item(WIDE)]}
        stored = server.client.responses.create(model=server.model, input=[output], max_output_tokens=1)
        assert "left out" in server.client.responses.input_items.list(stored.id).data[0].output
    with pytest.raises(SettingsError, match="--mmproj is of no use"):
        EngineSettings(mmproj="mmproj.gguf", no_vision=True)


def test_python_takes_images_as_it_has_them(seer, tiny_seer, tmp_path):
    (path := tmp_path / "wide.png").write_bytes(saved(WIDE))
    expected = seer.chat([user(image_part(WIDE), "hello")]).choices[0].message.content
    parts = [{"type": "image", "image": each} for each in (WIDE, WIDE.convert("RGBA"), path, saved(WIDE))]
    parts += [{"type": "image", "path": path}, {"type": "image_pil", "image_pil": WIDE}, image_part(WIDE)]
    with octavo.LLM(tiny_seer, backend="numpy", progress=False) as llm:
        greedy = octavo.SamplingParams(temperature=0, max_tokens=12)
        results = llm.chat([[user(part, "hello")] for part in parts], greedy)
        assert [result.text for result in results] == [expected] * len(parts)
        for part, words in (
            ({"image": str(path)}, "reads no files.*from allowed_media_domains"),
            ({"path": str(path)}, "pathlib.Path"),
            ({"image": Path(tmp_path, "none.png")}, "No such file"),
        ):
            with pytest.raises(octavo.RequestError, match=words):
                llm.chat([user({"type": "image", **part})])
