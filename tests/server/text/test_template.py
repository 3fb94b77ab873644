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


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_has_a_time_limit(source):
    with pytest.raises(RequestError, match="took over"):
        ChatTemplate(source, {}, seconds=0.05).render([], {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ ' ' * 10**11 }}",
        "{{ [0] * 10**11 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(10**11) }}",
        "{{ 'a' | center(10**11) }}",
        "{{ [[1]] | tojson(indent=10**11) }}",
        "{% set s = namespace(a='a') %}{% for _ in range(99) %}{% set s.a = s.a ~ s.a %}{% endfor %}",
        "{% set a = 'a' * 10**7 %}{% for _ in range(99999) %}{{ a }}{% endfor %}",
    ],
)
def test_a_template_has_a_size_limit(source):
    with pytest.raises(RequestError, match="made over"):
        ChatTemplate(source, {}).render([], {})


def test_a_stop_may_mix_text_and_control_tokens():
    finder = StopFinder(["a<end>b"], {7: "<end>"})
    assert [finder.push(b"x", 7), finder.push(b"a"), finder.push(b"", 7)] == [b"x", b"", b""]
    assert (finder.push(b"b"), finder.found) == (b"", True)


def test_many_long_stops_hold_back_only_what_could_start_one():
    finder = StopFinder(["a" * 1020 + f"{number:04}" for number in range(64)])
    assert b"".join(finder.push(b"a" * 10) for _ in range(110)) == b"a" * 80
    assert (finder.push(b"0063"), finder.found) == (b"", True)
