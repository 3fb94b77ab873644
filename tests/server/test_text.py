import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.model.loader import load_model
from octavo.server.errors import RequestError
from octavo.server.text.detokenizer import Detokenizer, utf8_decoder
from octavo.server.text.stops import StopFinder
from octavo.server.text.template import ChatTemplate
from tests.support import tiny


@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
)
def test_the_earliest_stop_wins_however_the_text_is_cut(pieces, stops):
    finder, text, sent = StopFinder(stops), "".join(pieces), ""
    for number, piece in enumerate([*pieces, ""]):
        if not finder.found:
            sent += finder.push(piece.encode(), final=number == len(pieces)).decode()
    starts = [text.index(stop) for stop in stops if stop in text]
    assert (sent, finder.found) == (text[: min(starts, default=None)], bool(starts))


def test_only_a_true_prefix_of_a_stop_is_held_back():
    finder = StopFinder(["END"])
    assert [finder.push(piece) for piece in (b"a E", b"N", b"E", b"x")] == [b"a ", b"", b"EN", b"Ex"]


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return load_model(str(tiny_llama)).tokenizer


@given(st.lists(st.integers(0, tiny.VOCAB_SIZE - 1)))
def test_any_tokens_read_as_the_tokenizers_library_decodes_them(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer, starts_text=False)
    utf8 = utf8_decoder()
    pieces = [utf8.decode(detokenizer.push(token)) for token in tokens]
    assert "".join(pieces) + utf8.decode(b"", final=True) == tiny.tokenizer().decode(tokens)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages[0] | tojson }}", '{"role": "<é>", "content": "x"}'),
        ("  {% if true %}\n{{ bos_token }}\n  {% endif %}\n", "<s>\n"),
        ("{% for n in range(5) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{% generation %}a{% endgeneration %}{{ strftime_now('%Y') | length }}", "a4"),
    ],
)
def test_templates_have_what_transformers_gives_them(source, expected):
    assert (
        ChatTemplate(source, {"bos_token": "<s>"}).render([{"role": "<é>", "content": "x"}], {}) == expected
    )


@pytest.mark.parametrize("source", ["{{ messages.append(1) }}", "{{ ''.__class__.__mro__ }}"])
def test_templates_are_sandboxed(source):
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate(source, {}).render([], {})
