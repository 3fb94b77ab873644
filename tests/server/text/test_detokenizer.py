import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.model.loader import load_model
from octavo.server.text.detokenizer import Detokenizer, utf8_decoder
from tests.support import tiny


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return load_model(str(tiny_llama)).tokenizer


@given(st.lists(st.integers(0, tiny.VOCAB_SIZE - 1)))
def test_any_tokens_read_as_the_tokenizers_library_decodes_them(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer, starts_text=False)
    utf8 = utf8_decoder()
    pieces = [utf8.decode(detokenizer.push(token)) for token in tokens]
    assert "".join(pieces) + utf8.decode(b"", final=True) == tiny.tokenizer().decode(tokens)
