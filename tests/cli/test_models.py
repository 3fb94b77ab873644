"""`octavo pull`, `list`, `show` and `rm`, on a cache in Hugging Face's layout."""

import hashlib
import json
import shutil

import pytest
from huggingface_hub import constants, scan_cache_dir
from typer.testing import CliRunner

from octavo.model.errors import ModelError
from octavo.server.cli import app
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.real import SMOLLM
from tests.support.terminal import run


def octavo(*arguments, typed=""):
    return CliRunner().invoke(app, arguments, input=typed, catch_exceptions=False)


def listed():
    return {entry["name"]: entry for entry in json.loads(octavo("list", "--json").stdout)}


def store(cache, name, folder, revision="a" * 40):
    repository = cache / f"models--{name.replace('/', '--')}"
    for part in ("blobs", "refs", f"snapshots/{revision}"):
        (repository / part).mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(revision)
    for file in folder.iterdir():
        blob = repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
        blob.write_bytes(file.read_bytes())
        (repository / "snapshots" / revision / file.name).symlink_to(blob)


@pytest.fixture
def cache(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache := tmp_path / "cache"))
    (ggufs := tmp_path / "ggufs").mkdir()
    for kind in ("F16", "Q8_0"):
        write_gguf(ggufs / f"m-{kind}.gguf", kind=kind)
    tiny.edit_json(tiny.write_model(tmp_path / "other") / "config.json", model_type="mamba")
    for name, folder in [
        ("a/tiny", tiny_llama),
        ("a/copy", tiny_llama),
        ("a/g", ggufs),
        ("a/m", tmp_path / "other"),
    ]:
        store(cache, name, folder)
    store(cache, "a/g", ggufs, "b" * 40)
    return cache


def test_list_names_what_the_other_commands_take(cache, tiny_llama):
    kinds = {"a/copy": "safetensors", "a/g:m-F16.gguf": "gguf", "a/g:m-Q8_0.gguf": "gguf", "a/m": "other"}
    assert {name: entry["kind"] for name, entry in listed().items()} == kinds | {"a/tiny": "safetensors"}
    assert sum(entry["bytes"] for entry in listed().values()) == sum(
        blob.stat().st_size for blob in cache.glob("*/blobs/*")
    )
    assert [line.split()[0] for line in octavo("list").stdout.splitlines()] == ["NAME", *listed()]
    assert "Q8_0" in octavo("show", "a/g:m-Q8_0.gguf").stdout
    assert octavo("show", "a/tiny", "--template").stdout == tiny.CHATML + "\n"
    with pytest.raises(ModelError, match="octavo pull"):
        octavo("show", "a/absent")


def test_rm_asks_first_and_takes_only_what_is_named(cache):
    everything = list(listed())
    assert [octavo("rm", "a/tiny", typed=answer).exit_code for answer in ("", "\n", "n\n")] == [1, 1, 1]
    for name in ("a/absent", "a/g:Q4_0", "a/g:", "a/../..", "a"):
        with pytest.raises(ModelError, match="missing"):
            octavo("rm", "a/tiny", name, "--yes")
    assert list(listed()) == everything
    octavo("rm", "a/tiny", typed="y\n")
    octavo("rm", "a/g:f16", "--yes")
    assert list(listed()) == ["a/copy", "a/g:m-Q8_0.gguf", "a/m"]
    assert len(list(cache.glob("models--a--g/blobs/*"))) == 1
    assert not scan_cache_dir(cache).warnings


def test_a_damaged_model_is_listed_and_can_be_removed(cache):
    (cache / "models--a--tiny/snapshots" / ("a" * 40) / "model.safetensors").resolve().unlink()
    assert listed()["a/tiny"]["kind"] == "other"
    octavo("rm", "a/tiny", "--yes")
    assert not (cache / "models--a--tiny").exists()
    assert listed()["a/copy"]["kind"] == "safetensors"


def test_rm_does_not_claim_what_it_was_refused(cache, monkeypatch):
    def refuse(path, **_):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(shutil, "rmtree", refuse)
    with pytest.raises(ModelError, match=r"cannot be removed: .*Permission denied"):
        octavo("rm", "a/tiny", "--yes")


def test_pull_refuses_a_folder(tiny_llama):
    with pytest.raises(ModelError, match="on this disk already"):
        octavo("pull", str(tiny_llama))


def test_pull_and_show_a_real_model():
    status, out, error = run("pull", SMOLLM)
    assert (status, out.split()[0]) == (0, SMOLLM)
    assert "%|" not in error  # no bar in a pipe
    facts = json.loads(octavo("show", SMOLLM, "--json").stdout)
    # As transformers counts them.
    assert (facts["parameters"], facts["layers"], facts["kv_heads"]) == (134_515_008, 30, 3)
    assert "chat" in facts["uses"]
    assert run("pull", SMOLLM, HF_HUB_OFFLINE="1")[0] == 1
