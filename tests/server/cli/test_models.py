"""`octavo pull`, `list`, `show` and `rm`, with a mock hub and a cache that huggingface_hub fills."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.cli.hf import app as hf
from typer.testing import CliRunner

from octavo.model.errors import ModelError
from octavo.server.cli import app
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.mock_hub import mock_hub
from tests.support.real import SMOLLM
from tests.support.terminal import run


def octavo(*arguments, typed=""):
    return CliRunner().invoke(app, arguments, input=typed, catch_exceptions=False)


def listed():
    return {entry["name"]: entry for entry in json.loads(octavo("list", "--json").stdout)}


def prune():
    """Runs `hf cache prune`."""
    hf.main(["cache", "prune", "--yes", "--cache-dir", constants.HF_HUB_CACHE], standalone_mode=False)


def stored(cache):
    """The weights in the store that repositories share."""
    return [file for file in cache.glob("blobs/*/*") if not file.suffix]


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    for kind in ("F16", "Q8_0"):
        write_gguf(folder / f"m-{kind}.gguf", kind=kind)
    return folder


@pytest.fixture
def cache(hub, tmp_path, tiny_llama, ggufs):
    """As another program fills it. The GGUFs are in two commits."""
    other = tiny.write_model(tmp_path / "other")
    tiny.edit_json(other / "config.json", model_type="mamba")
    for name, folder in [("a/tiny", tiny_llama), ("a/g", ggufs), ("a/m", other), ("a/g", ggufs)]:
        hub.publish(name, folder)
        snapshot_download(name)
    shutil.copytree(hub.folder("a/tiny"), hub.folder("a/copy"), symlinks=True)
    return hub.cache


def test_list_names_what_the_other_commands_take(cache, tiny_llama):
    kinds = {"a/copy": "safetensors", "a/g:m-F16.gguf": "gguf", "a/g:m-Q8_0.gguf": "gguf", "a/m": "other"}
    assert {name: entry["kind"] for name, entry in listed().items()} == kinds | {"a/tiny": "safetensors"}
    assert sum(entry["bytes"] for entry in listed().values()) == sum(
        blob.stat().st_size for blob in cache.glob("models--*/blobs/*")
    )
    assert [line.split()[0] for line in octavo("list").stdout.splitlines()] == ["NAME", *listed()]
    assert "Q8_0" in octavo("show", "a/g:m-Q8_0.gguf").stdout
    assert "\nShape " in octavo("show", "a/tiny").stdout
    assert octavo("show", "a/tiny", "--template").stdout == tiny.CHATML + "\n"
    with pytest.raises(ModelError, match="octavo pull"):
        octavo("show", "a/absent")


def test_rm_asks_first_and_takes_only_what_is_named(cache):
    everything = list(listed())
    assert [octavo("rm", "a/tiny", typed=answer).exit_code for answer in ("", "\n", "n\n")] == [1, 1, 1]
    for name in ("a/absent", "a/g:Q4_0", "a/g:", "hf.co/a/g:", "hf.co/a/g/tree/v9", "a/../..", "a"):
        with pytest.raises(ModelError, match="missing"):
            octavo("rm", "a/tiny", name, "--yes")
    assert list(listed()) == everything
    octavo("rm", "a/tiny", typed="y\n")
    octavo("rm", "a/g:f16", "--yes")
    assert list(listed()) == ["a/copy", "a/g:m-Q8_0.gguf", "a/m"]
    assert len(list(cache.glob("models--a--g/blobs/*"))) == 1
    assert not scan_cache_dir(cache).warnings


def test_a_damaged_model_is_listed_and_can_be_removed(cache):
    next(cache.glob("models--a--tiny/snapshots/*/tokenizer.json")).resolve().unlink()
    assert listed()["a/tiny"]["kind"] == "other"
    octavo("rm", "a/tiny", "--yes")
    assert not (cache / "models--a--tiny").exists()
    assert listed()["a/copy"]["kind"] == "safetensors"


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("name", ["a/g:Q8_0", "a/g", "https://huggingface.co/a/g/blob/main/m-Q8_0.gguf"])
def test_rm_leaves_the_same_file_of_another_repository(hub, ggufs, monkeypatch, is_shared, name):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SHARED_BLOBS", not is_shared)
    for repository in ("a/g", "b/g"):
        hub.publish(repository, ggufs)
    octavo("pull", "a/g:Q8_0", "a/g:F16", "b/g:Q8_0")
    assert len(stored(hub.cache)) == (2 if is_shared else 0)
    octavo("rm", name, "--yes")
    assert "a/g:m-Q8_0.gguf" not in listed()
    kept = Path(hf_hub_download("b/g", "m-Q8_0.gguf", local_files_only=True))
    assert kept.read_bytes() == (ggufs / "m-Q8_0.gguf").read_bytes()
    octavo("rm", *listed(), "--yes")
    assert not listed() and not stored(hub.cache)


@pytest.mark.parametrize("name", ["a/g", "a/g:Q8_0"])
def test_rm_leaves_the_files_of_a_copied_folder(hub, ggufs, name):
    hub.publish("a/g", ggufs)
    octavo("pull", "a/g:Q8_0", "a/g:F16")
    shutil.copytree(hub.folder("a/g"), hub.folder("a/copy"), symlinks=True)
    octavo("rm", name, "--yes")
    assert "Q8_0" in octavo("show", "a/copy:Q8_0").stdout


def test_rm_of_a_damaged_model_frees_its_weights(hub, tiny_llama):
    hub.publish("a/tiny", tiny_llama)
    octavo("pull", "a/tiny")
    next(hub.cache.glob("*/snapshots/*/tokenizer.json")).resolve().unlink()
    assert listed()["a/tiny"]["bytes"] > (tiny_llama / "model.safetensors").stat().st_size
    octavo("rm", "a/tiny", "--yes")
    assert not stored(hub.cache)


def test_what_was_pulled_outlives_a_prune_and_other_programs_find_it(hub, tiny_llama, ggufs):
    pinned = hub.publish("a/tiny", tiny_llama)
    main = hub.publish("a/tiny", tiny_llama)
    hub.publish("a/g", ggufs)
    octavo("pull", "a/tiny", "a/g:F16")
    octavo("pull", "a/tiny", "--revision", pinned)
    hub.publish("a/g", ggufs)  # as when its README changes
    octavo("pull", "a/g:Q8_0")
    prune()
    assert len(list(hub.folder("a/g").glob("snapshots/*"))) == 1
    assert list(listed()) == ["a/g:m-F16.gguf", "a/g:m-Q8_0.gguf", "a/tiny"]
    assert hub.fetched.count("m-F16.gguf") == 1
    assert pinned in octavo("show", "a/tiny", "--revision", pinned).stdout
    with hub.offline():
        assert Path(hf_hub_download("a/tiny", "model.safetensors")).parent.name == main
        assert Path(snapshot_download("a/tiny")).name == main


def test_each_command_takes_a_revision(hub, tmp_path):
    folder = tiny.write_model(tmp_path / "remote")
    hub.publish("a/tiny", folder, "v1")
    tiny.edit_json(folder / "config.json", model_type="mamba")
    hub.publish("a/tiny", folder)
    with pytest.raises(ModelError, match="mamba"):
        octavo("pull", "a/tiny")
    for command in [
        ["quantize", "a/tiny", str(tmp_path / "out.gguf")],
        ["pull", "a/tiny"],
        ["show", "a/tiny"],
        ["complete", "Hello", "--model", "a/tiny", "--max-tokens", "1", "--backend", "numpy"],
        ["chat", "a/tiny", "--max-tokens", "1", "--backend", "numpy"],
    ]:
        assert octavo(*command, "--revision", "v1", typed="Hello").exit_code == 0
    octavo("rm", "hf.co/a/tiny/tree/v1", "--yes")
    with pytest.raises(ModelError, match="v1 is not in the cache"):
        octavo("show", "a/tiny", "--revision", "v1")
    with pytest.raises(ModelError, match="unsupported architecture mamba"):
        octavo("show", "a/tiny")


def test_rm_of_a_revision_leaves_a_commit_that_main_names_too(hub, tiny_llama):
    commit = hub.publish("a/tiny", tiny_llama)
    octavo("pull", "a/tiny")
    with pytest.raises(ModelError, match="is also main"):
        octavo("rm", f"hf.co/a/tiny/tree/{commit}", "--yes")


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
    info = json.loads(octavo("show", SMOLLM, "--json").stdout)
    # As transformers counts them.
    assert (info["parameters"], info["layers"], info["kv_heads"]) == (134_515_008, 30, 3)
    assert "chat" in info["uses"]
    assert run("pull", SMOLLM, HF_HUB_OFFLINE="1")[0] == 1
