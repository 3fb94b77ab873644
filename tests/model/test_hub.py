"""Downloads, from a stand-in for the hub that keeps files in the real cache layout."""

import os
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from octavo.model import hub
from octavo.model.errors import ModelError
from octavo.model.loader import load_model
from octavo.model.quantization import weight_types
from tests.support import tiny
from tests.support.gguf_files import write_gguf


@pytest.fixture
def remote(tmp_path, monkeypatch):
    state = SimpleNamespace(
        folder=tiny.write_model(tmp_path / "remote"), sha="first", broken=None, fetched=[]
    )

    def model_info(_, name, **options):
        if state.broken == "listing":
            raise ConnectionError("no route")
        files = (str(path.relative_to(state.folder)) for path in state.folder.rglob("*") if path.is_file())
        return SimpleNamespace(sha=state.sha, siblings=[SimpleNamespace(rfilename=file) for file in files])

    def download(name, file, revision):
        if state.broken == file:
            raise ConnectionError("reset")
        state.fetched.append(file)
        target = tmp_path / "cache/models--owner--model/snapshots" / revision / file
        target.parent.mkdir(parents=True, exist_ok=True)
        return os.fspath(shutil.copy(state.folder / file, target))

    monkeypatch.setattr(hub.HfApi, "model_info", model_info)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return state


def test_only_the_files_needed_are_fetched(remote):
    (remote.folder / "pytorch_model.bin").touch()
    assert load_model("owner/model").name == "owner/model"
    assert remote.fetched[-1] == "model.safetensors"
    assert "pytorch_model.bin" not in remote.fetched


def test_an_unsupported_model_is_refused_before_its_weights(remote):
    tiny.edit_json(remote.folder / "config.json", model_type="mamba")
    with pytest.raises(ModelError, match="unsupported architecture"):
        load_model("owner/model")
    assert remote.fetched == ["config.json"]


def test_a_tag_picks_one_gguf(remote):
    (remote.folder / "model.safetensors").unlink()
    for name, kind in [("m-F16", "F16"), ("m-BF16", "BF16"), ("m.Q4_K_M", "Q4_0"), ("mmproj-F16", "F32")]:
        write_gguf(remote.folder / f"{name}.gguf", kind=kind)
    for tag, kind in [(":f16", "F16"), (":m-BF16.gguf", "BF16"), ("", "Q4_0")]:
        assert weight_types(load_model(f"owner/model{tag}").plan) == [kind]
    assert remote.fetched == ["m-F16.gguf", "m-BF16.gguf", "m.Q4_K_M.gguf"]
    with pytest.raises(ModelError, match=r"no single GGUF file is Q2_K.*m-BF16\.gguf"):
        load_model("owner/model:Q2_K")
    remote.broken = "listing"
    assert weight_types(load_model("owner/model:F16").plan) == ["F16"]


def test_a_tag_fetches_every_part(remote):
    write_gguf(remote.folder / "m-Q8_0.gguf", kind="Q8_0", split=12)
    assert weight_types(load_model("owner/model:Q8_0").plan) == ["Q8_0"]
    assert remote.fetched == ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]


def test_a_gated_repository(remote, monkeypatch):
    def refuse(*_, **__):
        raise hub.errors.GatedRepoError("403", response=Mock())

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(ModelError, match=r"owner/model: gated.*HF_TOKEN"):
        load_model("owner/model")


def test_a_cached_model_outlives_a_failed_update_and_the_network(remote):
    remote.broken = "listing"
    with pytest.raises(ModelError, match=r"owner/model: missing.*no route"):
        load_model("owner/model")
    remote.broken = None
    load_model("owner/model")
    tiny.edit_json(remote.folder / "config.json", max_position_embeddings=99)
    remote.sha = "second"
    for remote.broken, context in [("model.safetensors", 256), ("listing", 256), (None, 99)]:
        assert load_model("owner/model").plan.context_length == context
