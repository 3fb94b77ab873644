"""`--config`: what the file gives each model, what wins over it, and its errors."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from octavo.server.cli import app
from octavo.server.cli.commands import serve
from octavo.server.errors import SettingsError
from octavo.server.runtime.params import parse_sampling_defaults
from tests.support.servers import serving

CONFIG = """
port = 9000
api-key = "secret"
max_model_len = 100
kv-cache-dir = "pages"
temperature = 0.5
top-k = 5

[[models]]
model = "owner/chat"
served-model-name = ["chat", "gpt-4o"]
quantization = "q4_0"
lora = "./tuned"
temperature = 0.1

[[models]]
model = "beside.gguf"
served-model-name = "embed"
max-model-len = 200
chat-template = "{{ messages }}"
"""


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Makes a function that returns what `octavo serve` would start with a file's text."""

    class Started(Exception):
        pass

    def stop(start, http):
        specs, registry, defaults = start.args
        raise Started(SimpleNamespace(specs=specs, registry=registry, defaults=defaults, http=http))

    def run(text, *flags, **variables):
        path = tmp_path / "octavo.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        error = CliRunner().invoke(app, ["serve", f"--config={path}", *flags], env=variables).exception
        if not isinstance(error, Started):
            raise error
        return error.args[0]

    (tmp_path / "beside.gguf").touch()
    monkeypatch.setattr(serve, "_serve", stop)
    monkeypatch.setattr(serve, "logging_as", lambda *_: nullcontext())
    return run


def sampling_of(spec):
    return json.loads(spec.settings.sampling_defaults)


def test_a_table_wins_over_the_top_of_the_file(served, tmp_path):
    started = served(CONFIG)
    chat, embed = started.specs
    assert (started.http.port, started.http.api_key, started.defaults.max_model_len) == (
        9000,
        ("secret",),
        100,
    )
    assert (chat.source, chat.names) == ("owner/chat", ("chat", "gpt-4o"))
    assert (embed.source, embed.names) == (str(tmp_path / "beside.gguf"), ("embed",))
    assert [each.settings.max_model_len for each in started.specs] == [100, 200]
    assert [each.settings.quantization for each in started.specs] == ["q4_0", "auto"]
    assert [each.settings.lora for each in started.specs] == [(str(tmp_path / "tuned"),), ()]
    assert [sampling_of(each)["temperature"] for each in started.specs] == [0.1, 0.5]
    assert (sampling_of(chat)["top_k"], embed.settings.chat_template) == (5, "{{ messages }}")
    assert chat.settings.kv_cache_dir == str(tmp_path / "pages")
    assert served(CONFIG.replace("\n", "\r\n").encode("utf-8-sig")) == started


def test_flags_win_over_variables_and_those_over_the_file(served):
    flags = [
        "--port=8000",
        "--quantization=auto",
        "--chat-template={{ a }}",
        '--sampling-defaults={"top_k": 9}',
    ]
    started = served(CONFIG, *flags, OCTAVO_PORT="1", OCTAVO_MAX_MODEL_LEN="50", OCTAVO_LORA="other")
    assert started.http.port == 8000  # though that is also the default
    assert {(each.settings.quantization, each.settings.max_model_len) for each in started.specs} == {
        ("auto", 50)
    }
    assert sampling_of(started.specs[0]) == {"temperature": 0.1, "top_k": 9}
    # These describe one model, the first.
    assert [each.settings.chat_template for each in started.specs] == ["{{ a }}", "{{ messages }}"]
    assert [each.settings.lora for each in started.specs] == [("other",), ()]


def test_a_model_on_the_command_line_replaces_the_files_but_keeps_its_table(served):
    embed, other = served(CONFIG, "embed", "owner/other").specs
    assert (embed.names, embed.settings.max_model_len) == (("embed",), 200)
    assert (other.source, other.settings.max_model_len) == ("owner/other", 100)
    assert [each.names for each in served(CONFIG, OCTAVO_MODEL="owner/chat").specs] == [("chat", "gpt-4o")]


def test_a_path_has_its_table_however_it_is_spelt(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for spelling in ("beside.gguf", "./beside.gguf", "~/beside.gguf"):
        assert [each.names for each in served(CONFIG, spelling, HOME=str(tmp_path)).specs] == [("embed",)]


def test_a_star_is_for_every_model_and_takes_no_name_away(served):
    def names(text, *given):
        return [each.names for each in served(text, *(f"--served-model-name={x}" for x in given)).specs]

    starred = [("chat", "gpt-4o", "*"), ("embed", "*")]
    assert names(CONFIG, "*") == names('served-model-name = "*"' + CONFIG) == starred
    assert names(CONFIG, "mine", "*") == [("mine", "*"), ("embed", "*")]
    assert names(CONFIG, "mine") == [("mine",), ("embed",)]


def test_one_model_may_be_listed_twice_or_at_the_top_or_not_at_all(served):
    twice = '[[models]]\nmodel="a"\n[[models]]\nmodel="a"\nlora="b"\nserved-model-name="c"'
    assert [each.settings.lora for each in served(twice).specs] == [(), ("b",)]
    assert [(each.source, each.settings.lora) for each in served('model="a"\nlora="b"').specs] == [
        ("a", ("b",))
    ]
    assert served("on-demand = true").specs == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-model-length = 5", "unknown key 'max-model-length'; the nearest is max-model-len"),
        (
            '[[models]]\nmodel="a"\ntemprature=1',
            "number 1, unknown key 'temprature'; the nearest is temperature",
        ),
        ('[[models]]\nmodel="a"\nnames=["b"]', "the nearest is served-model-name"),
        ("context = 4096", "the nearest is max-model-len"),
        ('[[models]]\nmodel="a"\nthreads=1', "threads is for the whole server"),
        ("[[models]]\nmax-n=1", "the key model is missing"),
        ('[models.chat]\nmodel="a"', r"starts with \[\[models\]\]"),
        ("[server]\nport=1", "unknown table 'server'"),
        ('port = "80"', "port must be a valid integer, with no quotes"),
        ("port = true", "port must be a valid integer"),
        ("port = 70000", "port must be from 0 to 65,535, not 70,000"),
        ('quantization = "q5"', "quantization must be 'auto', 'none'"),
        ("top-p = 2", "top_p: Input should be less than or equal to 1"),
        ("max-n = 1\nmax_n = 2", "max_n is given twice"),
        ("host = localhost", r"not valid TOML: .*line 1"),
        ("port = 1".encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_an_error_names_the_file_and_the_key(served, text, message):
    with pytest.raises(SettingsError, match=rf"octavo\.toml: .*{message}"):
        served(text)


def test_sampling_defaults_apply_where_a_request_is_silent(tiny_llama):
    def text(**fields):
        body = {"prompt": "Hello", "max_tokens": 8, **fields}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    with serving(tiny_llama, backend="numpy", sampling_defaults='{"seed": 3, "temperature": 1.5}') as server:
        assert text() == text(seed=3, temperature=1.5) != text(seed=4)
        assert text() != text(temperature=0)


@pytest.mark.parametrize(("text", "message"), [('{"n": 2}', "but not 'n'"), ("hot", "must be a JSON object")])
def test_bad_sampling_defaults_are_refused(text, message):
    with pytest.raises(SettingsError, match=message):
        parse_sampling_defaults(text)
