"""Downloads from a mock hub, and what the cache then serves offline, whichever program filled it."""

import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from octavo import LLM
from octavo.model.errors import ModelError
from octavo.model.hub import download, parse_name
from octavo.model.loader import load_model
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.cli.banner import banner
from octavo.server.runtime.registry import Registry
from tests.support import tiny
from tests.support.engines import running
from tests.support.gguf_files import write_gguf
from tests.support.mock_hub import mock_hub

NAME = "owner/model"
BASICS = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def folder(tmp_path):
    return tiny.write_model(tmp_path / "remote")


@pytest.fixture
def ggufs(tmp_path):
    (tmp_path / "ggufs").mkdir()
    return tmp_path / "ggufs"


@pytest.fixture
def encoder(tmp_path):
    """As sentence-transformers saves one. Its pooling is not the one that an encoder gets by default."""
    folder = tiny.write_model(tmp_path / "encoder", "bert")
    modules = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "1_Pooling"}]
    tiny.write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir()
    tiny.write_json(folder / "1_Pooling/config.json", {"pooling_mode_lasttoken": True})
    return folder


def publish_with_context(hub, folder, context, revision="main"):
    """The context tells the commits apart."""
    tiny.edit_json(folder / "config.json", max_position_embeddings=context)
    return hub.publish(NAME, folder, revision)


def context(name=NAME, **options):
    return load_model(name, **options).plan.context_length


def fetch_only(files, revision=None):
    """As another program would. Given a commit, it is also how Octavo 0.1 did, which left no ref."""
    for file in files:
        hf_hub_download(NAME, file, revision=revision)


def test_only_the_files_needed_are_fetched(hub, folder):
    (folder / "pytorch_model.bin").touch()
    tiny.write_json(folder / "chat_template.json", {"chat_template": tiny.CHATML})
    hub.publish(NAME, folder)
    assert load_model(NAME).name == NAME
    assert sorted(hub.fetched) == sorted([*BASICS, "chat_template.json"])
    assert hub.fetched[-1] == "model.safetensors"


def test_an_adapter_is_not_passed_over(hub, folder):
    tiny.write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    hub.publish(NAME, folder)
    assert (download(parse_name(NAME)).path / "adapter_config.json").exists()
    with pytest.raises(ModelError, match="the weights beside this adapter"):
        load_model(NAME)


@pytest.mark.parametrize("cause", ["unsupported architecture mamba", "unsupported.*pickled"])
def test_an_unsupported_model_is_refused_before_its_weights_and_again_from_the_cache(hub, folder, cause):
    if "mamba" in cause:
        tiny.edit_json(folder / "config.json", model_type="mamba")
    else:
        (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.publish(NAME, folder)
    for downloads in (True, False):
        with pytest.raises(ModelError, match=cause):
            load_model(NAME, downloads=downloads)
    assert hub.fetched == ["config.json"]


def test_a_tag_picks_one_gguf(hub, ggufs):
    for name, kind in [("m-F16", "F16"), ("m-BF16", "BF16"), ("m.Q4_K_M", "Q4_0"), ("mmproj-F16", "F32")]:
        write_gguf(ggufs / f"{name}.gguf", kind=kind)
    hub.publish(NAME, ggufs)
    for tag, kind in [(":f16", "F16"), (":m-BF16.gguf", "BF16"), ("", "Q4_0")]:
        model = load_model(NAME + tag)
        assert (weight_types(model.plan), model.checkpoint.notes) == ([kind], [])
    assert hub.fetched == ["m-F16.gguf", "m-BF16.gguf", "m.Q4_K_M.gguf"]
    with pytest.raises(ModelError, match=r"no single GGUF file is Q2_K.*m-BF16\.gguf"):
        load_model(f"{NAME}:Q2_K")
    with hub.offline():
        assert weight_types(load_model(f"{NAME}:F16").plan) == ["F16"]


def test_with_no_usual_type_the_nearest_runs_and_the_banner_says_so(hub, ggufs):
    write_gguf(ggufs / "m-Q8_0.gguf", kind="Q8_0")
    for other in ("m-F16.gguf", "m-Q2_K.gguf", "imatrix.gguf", "mtp-m-Q4_K_M.gguf", "config.json"):
        (ggufs / other).touch()
    hub.publish(NAME, ggufs)
    with running(NAME, backend="numpy") as runtime:
        (note,) = runtime.model.checkpoint.notes
        assert note in banner(Registry.of(runtime), "http://localhost:8000", needs_api_key=False)
    assert "No Q4_K_M" in note and "Q8_0" in note
    assert hub.fetched == ["m-Q8_0.gguf"]


@pytest.mark.parametrize(
    "name", [f"{NAME}:Q8_0", f"https://huggingface.co/{NAME}/blob/main/m-Q8_0-00002-of-00002.gguf"]
)
def test_every_part_is_fetched(hub, ggufs, name):
    write_gguf(ggufs / "m-Q8_0.gguf", kind="Q8_0", split=12)
    hub.publish(NAME, ggufs)
    assert weight_types(load_model(name).plan) == ["Q8_0"]
    assert hub.fetched == ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("text", "tag", "revision"),
    [
        ("hf.co/a/m:Q4_K_M", "Q4_K_M", "main"),
        ("huggingface.co/a/m", "", "main"),
        ("https://huggingface.co/a/m/", "", "main"),
        ("https://www.huggingface.co/a/m?library=transformers#usage", "", "main"),
        ("https://hf.co/a/m:q8_0", "q8_0", "main"),
        ("https://huggingface.co/a/m/tree/v1.0", "", "v1.0"),
        ("https://huggingface.co/a/m/tree/refs%2Fpr%2F3", "", "refs/pr/3"),
        ("https://huggingface.co/a/m/tree/main/Q8_0", "Q8_0", "main"),
        ("https://huggingface.co/a/m/blob/v2/big/m%20x.gguf", "big/m x.gguf", "v2"),
        ("https://huggingface.co/a/m/resolve/main/m.gguf?download=true", "m.gguf", "main"),
        ("https://huggingface.co/a/m?show_file_info=m.gguf", "m.gguf", "main"),
        ("https://huggingface.co/a/m/blob/main/model.safetensors", "", "main"),
        ("hf://a/m@v2/m.gguf", "m.gguf", "v2"),
    ],
)
def test_the_spellings_of_a_name(text, tag, revision):
    name = parse_name(text)
    assert (name.repository, name.tag, name.revision) == ("a/m", tag, revision)


@pytest.mark.parametrize(
    ("text", "revision", "cause"),
    [
        ("https://example.com/a/m", None, "not the URL of a model on Hugging Face"),
        ("https://huggingface.co/a", None, "not the URL of a model on Hugging Face"),
        ("https://huggingface.co/datasets/a/m", None, "the URL of a dataset"),
        ("hf.co/a/m/blob/main/m.gguf:Q8_0", None, "both m.gguf and Q8_0"),
        ("hf.co/a/m/tree/v1", "v2", "the revision v1, but --revision is v2"),
        ("a/m", "../../elsewhere", "not a branch, a tag or a commit"),
        ("a/m", "", "not a branch, a tag or a commit"),
    ],
)
def test_a_name_that_is_no_model_says_why(text, revision, cause):
    with pytest.raises(ModelError, match=cause):
        parse_name(text, revision)


@pytest.mark.parametrize(
    ("file", "status", "headers", "cause"),
    [
        ("config.json", 401, {"X-Error-Code": "GatedRepo"}, "gated: accept its terms at .*/owner/model"),
        ("config.json", 403, {"X-Error-Code": "GatedRepo"}, "gated: accept its terms.*HF_TOKEN"),
        ("model.safetensors", 403, {}, "gated.*accept its terms.*HF_TOKEN"),
        ("", 403, {}, "gated.*accept its terms.*HF_TOKEN"),
        ("", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, ".*refused your token"),
        ("", 503, {}, "missing.*download from Hugging Face failed: HTTP 503"),
    ],
)
def test_a_refusal_is_explained(hub, folder, file, status, headers, cause):
    hub.publish(NAME, folder)
    hub.refusals[file] = status, headers
    with pytest.raises(ModelError, match=f"^{NAME}: {cause}"):
        load_model(NAME)


def test_a_cached_model_outlives_a_failed_update_and_the_network(hub, folder):
    first = publish_with_context(hub, folder, 100)
    load_model(NAME)
    publish_with_context(hub, folder, 200)
    for file in ("model.safetensors", ""):
        hub.refusals = {file: (410, {})}
        model = load_model(NAME)
        assert model.plan.context_length == 100
        assert model.checkpoint.notes == ["This is the cached copy. Its update failed: HTTP 410"]
        assert (hub.folder(NAME) / "refs/main").read_text() == first
    hub.refusals = {}
    assert context() == 200


def test_offline_a_revision_picks_the_snapshot_and_the_folders_time_does_not(hub, folder):
    old = publish_with_context(hub, folder, 100)
    fetch_only(BASICS, old)
    publish_with_context(hub, folder, 200, "refs/pr/1")
    main = publish_with_context(hub, folder, 300)
    wanted = {None: 300, "refs/pr/1": 200}
    assert {revision: context(revision=revision) for revision in wanted} == wanted
    with pytest.raises(ModelError, match="no branch, tag or commit v9"):
        context(revision="v9")
    os.utime(hub.folder(NAME) / "snapshots" / main, (0, 0))
    wanted |= {"main": 300, old: 100, old[:7]: 100}
    with hub.offline():
        assert {revision: context(revision=revision) for revision in wanted} == wanted
        assert context(f"https://huggingface.co/{NAME}/tree/{old}") == 100
        with pytest.raises(ModelError, match="the cache has main, refs/pr/1 but not v9"):
            context(revision="v9")


def test_another_revision_never_stands_in_for_main(hub, folder):
    commit = publish_with_context(hub, folder, 100, "dev")
    publish_with_context(hub, folder, 200)
    with LLM(NAME, revision=commit, backend="numpy") as llm:
        assert llm.max_model_len == 100
    with hub.offline(), pytest.raises(ModelError, match="but not main; give --revision"):
        load_model(NAME)
    with pytest.raises(ModelError, match="only for a Hugging Face name"):
        load_model(str(folder), revision="dev")


def test_a_model_outlives_another_program_moving_main(hub, folder):
    first = publish_with_context(hub, folder, 100)
    load_model(NAME)
    publish_with_context(hub, folder, 200)
    fetch_only(["config.json"])
    model = load_model(NAME, downloads=False)
    assert model.plan.context_length == 100
    assert first[:8] in model.checkpoint.notes[0]


def test_what_the_first_release_downloaded_still_opens(hub, folder):
    tiny.write_json(folder / "chat_template.json", {"chat_template": tiny.CHATML})
    fetch_only(BASICS, publish_with_context(hub, folder, 100))
    os.utime(next(hub.folder(NAME).glob("snapshots/*")), (0, 0))
    commit = publish_with_context(hub, folder, 200)
    fetch_only(BASICS, commit)
    fetch_only(["config.json"], publish_with_context(hub, folder, 300))  # an update that was cut short
    assert not (hub.folder(NAME) / "refs").exists()
    with hub.offline():
        model = load_model(NAME)
    assert (model.plan.context_length, model.checkpoint.notes) == (200, [])
    snapshot_download(NAME, revision=commit, allow_patterns="config.json")  # leaves a listing
    assert context(downloads=False) == 200


def test_an_encoder_with_no_modules_opens_offline(hub, encoder, caplog):
    (encoder / "modules.json").unlink()
    fetch_only(BASICS, hub.publish(NAME, encoder))
    load_model(NAME, downloads=False)  # as Octavo 0.1 left it, which does not say that there is no such file
    assert "modules.json" in caplog.text
    caplog.clear()
    load_model(NAME)
    assert not load_model(NAME, downloads=False).checkpoint.notes
    assert "modules.json" not in caplog.text


@pytest.mark.parametrize("leaves_listing", [False, True])
@pytest.mark.parametrize(
    ("fetched", "missing"), [([], "modules.json"), (["modules.json"], "1_Pooling/config.json")]
)
def test_an_encoder_that_was_fetched_in_part_is_not_pooled_by_a_guess(
    hub, encoder, leaves_listing, fetched, missing
):
    hub.publish(NAME, encoder)
    if leaves_listing:
        snapshot_download(NAME, allow_patterns=[*BASICS, *fetched])
        missing = "1_Pooling/config.json"
    else:
        fetch_only([*BASICS, *fetched])
    with hub.offline(), pytest.raises(ModelError, match=missing):
        load_model(NAME)
    assert load_model(NAME).checkpoint.readout.pooling == "last"


def test_dense_modules_are_downloaded(hub, tmp_path):
    hub.publish(NAME, tiny.write_model(tmp_path / "remote", "embeddinggemma"))
    assert len(load_model(NAME).plan.embedding_head.ops) == 2


def test_a_decoder_that_was_fetched_in_part_runs_and_says_what_it_may_lack(hub, folder):
    hub.publish(NAME, folder)
    fetch_only(BASICS)
    (note,) = load_model(NAME, downloads=False).checkpoint.notes
    assert "generation_config.json" in note
    (Path(hf_hub_download(NAME, "tokenizer.json"))).unlink()
    with hub.offline(), pytest.raises(ModelError, match=r"tokenizer\.json is not in the cache.*OFFLINE"):
        load_model(NAME)
