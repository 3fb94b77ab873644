"""The page, on a server that has several models."""

from playwright.sync_api import expect

from tests.server.web.driving import fill, finished, send
from tests.support import tiny
from tests.support.servers import serving_several


def test_a_conversation_goes_on_with_the_chosen_model(visit, tmp_path):
    for name, case in {"a-embedder": "bert", "b": "llama", "c & <b>": "qwen3"}.items():
        tiny.write_model(tmp_path / name, case)
    with serving_several(models_dir=tmp_path) as server:
        page = visit(server.url)
        picker = page.get_by_role("combobox", name="Model")
        expect(picker.locator("option")).to_have_text(["b", "c & <b>", "a-embedder"])
        expect(page.locator("#model-info")).to_contain_text("loaded at its first request")
        fill(page, max_tokens=3)
        assert send(page, "Hello")["model"] == "b"
        finished(page)
        expect(page.locator("#model-info")).to_contain_text("numpy")

        picker.select_option("c & <b>")
        expect(page).to_have_title("c & <b> · Octavo")
        body = send(page, "Again")
        assert (body["model"], len(body["messages"])) == ("c & <b>", 3)
        finished(page)

        picker.select_option("a-embedder")
        expect(page.locator("#encoder-example")).to_contain_text('"model": "a-embedder"')
        page.reload()
        expect(picker).to_have_value("a-embedder")
        assert [model.name for model in server.service.registry.known() if model.runtime] == ["b", "c & <b>"]
        page.close()
