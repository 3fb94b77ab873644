"""What a model's own settings add to a request's sampling parameters."""

import gguf

from octavo.model.formats.gguf.export import export
from octavo.model.loader import load_model
from tests.support import tiny
from tests.support.servers import serving


def test_suppressed_tokens_are_written_only_if_a_request_asks_for_them(tmp_path):
    """They pass through a GGUF. An id that no token has is passed over, as transformers does."""
    the, llo = (tiny.tokenizer().token_to_id(piece) for piece in ("Ġthe", "llo"))
    suppressed = [token for token in range(1000) if token != the]
    folder = tiny.write_model(tmp_path / "source")
    tiny.write_json(folder / "generation_config.json", {"suppress_tokens": suppressed})
    path = tmp_path / "model.gguf"
    export(load_model(str(folder)), path, lambda *_: None)
    field = gguf.GGUFReader(path).fields["tokenizer.ggml.suppress_tokens"]
    assert field.types[-1] == gguf.GGUFValueType.INT32  # llama.cpp refuses any other
    with serving(path, backend="numpy") as server:
        assert server.complete(max_tokens=2, logit_bias={"5": -1}).choices[0].text == " the the"
        assert server.complete(max_tokens=2, logit_bias={str(llo): 50}).choices[0].text == "llollo"
