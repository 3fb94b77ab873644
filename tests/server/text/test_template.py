import pytest

from octavo.server.errors import RequestError
from octavo.server.text.templating.template import ChatTemplate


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
