"""The prefix cache that outlives a server."""

import errno
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.request import Request
from octavo.server.errors import SettingsError
from octavo.server.scheduling.caches import disk as disk_cache
from octavo.server.scheduling.caches import page_files
from tests.support import tiny
from tests.support.engines import generate, running
from tests.support.servers import eventually

PROMPT = tiny.tokens(100)  # six whole pages


def ask(runtime, prompt=PROMPT, salt=""):
    """The reply, and how many tokens were cached."""
    params = SamplingParams(seed=1, max_tokens=5, ignore_eos=True, cache_salt=salt)
    ((choice,),) = generate(runtime.engine, Request([prompt], params, logprobs=3))
    return choice.logprobs, choice.usage.cached_tokens


def once(model, folder, **settings):
    with running(model, **{"backend": "numpy", "kv_cache_dir": str(folder)} | settings) as runtime:
        return ask(runtime)


def pages(folder):
    """Least recently used first, which for one prompt is from its end."""
    return sorted((folder / "pages").iterdir(), key=lambda path: path.stat().st_mtime_ns)


def test_a_restart_finds_the_pages_and_gives_the_same_bits(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_BYTES_LOADED_IN_A_STEP", 1)  # so that loading takes several steps
    reply, cached = once(tiny_llama, tmp_path, backend="cpu", threads=1)
    assert cached == 0
    assert once(tiny_llama, tmp_path, backend="cpu", threads=2, max_model_len=128, kv_cache_tokens=128) == (
        reply,
        96,
    )
    assert {stat.S_IMODE(path.stat().st_mode) for path in pages(tmp_path)} == {0o600}
    assert stat.S_IMODE((tmp_path / "pages").stat().st_mode) == 0o700
    assert once(tiny_llama, tmp_path, backend="cpu", instruction_set="portable", quantization="q4_0")[1] == 0
    assert once(tiny_llama, tmp_path)[1] == 0


def test_whatever_changes_the_bits_is_a_miss(tmp_path, monkeypatch):
    model = tiny.write_model(tmp_path / "model")
    folder = tmp_path / "cache"
    assert [once(model, folder)[1] for _ in range(2)] == [0, 96]
    assert once(model, folder, quantization="none")[1] == 0
    assert once(model, folder, kv_cache_dtype="q8")[1] == 0
    with running(model, backend="numpy", kv_cache_dir=str(folder)) as runtime:
        assert ask(runtime, salt="other")[1] == 0
    tiny.edit_json(model / "config.json", rms_norm_eps=0.123)
    assert once(model, folder)[1] == 0
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.weight"][-1, -1] += np.float32(1)
    save_file(weights, model / "model.safetensors")
    assert once(model, folder)[1] == 0
    monkeypatch.setattr(disk_cache, "__version__", "next")
    assert once(model, folder)[1] == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: data[:-1],
        lambda data, _: data + b"\0",
        lambda data, _: b"",
        lambda data, _: data[:99] + bytes([data[99] ^ 1]) + data[100:],
        lambda _, other: other,
    ],
)
def test_a_damaged_page_is_a_miss_and_is_mended(tiny_llama, tmp_path, damage):
    once(tiny_llama, tmp_path)
    last, *_, third, _, _ = pages(tmp_path)
    third.write_bytes(damage(third.read_bytes(), last.read_bytes()))
    half_written = third.with_name(f"{third.name}.1.tmp")
    foreign = third.with_name("notes.txt")
    half_written.touch()
    foreign.touch()
    assert [once(tiny_llama, tmp_path)[1] for _ in range(2)] == [32, 96]
    assert (half_written.exists(), foreign.exists()) == (False, True)


def test_the_cap_evicts_the_least_recently_used_from_its_end(tiny_llama, tmp_path):
    def cached(cap_in_pages, *prompts):
        with running(tiny_llama, backend="numpy", kv_cache_dir=str(tmp_path)) as runtime:
            runtime.disk._cap = cap_in_pages * (page_files.HEADER_BYTES + runtime.disk._bytes_of("full"))
            found = [ask(runtime, prompt)[1] for prompt in prompts]
        assert len(pages(tmp_path)) <= cap_in_pages
        return found

    other = tiny.tokens(40, "other")
    assert cached(4, PROMPT) == [0]
    assert cached(4, PROMPT) == [64]
    assert cached(4, other) == [0]
    assert cached(4, other, PROMPT) == [32, 32]


def test_a_full_disk_is_one_warning(tiny_llama, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with running(tiny_llama, backend="numpy", kv_cache_dir=str(tmp_path)) as runtime:
        with monkeypatch.context() as patched:
            patched.setattr(Path, "replace", full)
            assert ask(runtime)[0]
            eventually(lambda: not runtime.disk._files._unwritten)
        assert not pages(tmp_path)
        assert caplog.text.count("No space left") == 1
        ask(runtime)
    assert once(tiny_llama, tmp_path)[1] == 96


def test_the_folder_may_be_removed_under_a_running_server(tiny_llama, tmp_path):
    with running(tiny_llama, backend="numpy", kv_cache_dir=str(tmp_path)) as runtime:
        ask(runtime)
        eventually(lambda: not runtime.disk._files._unwritten)
        shutil.rmtree(tmp_path / "pages")
        eventually(lambda: ask(runtime) and len(list(tmp_path.glob("pages/" + "?" * 64))) == 6)
    assert once(tiny_llama, tmp_path)[1] == 96


def test_a_folder_that_cannot_be_private_is_refused(tiny_llama, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "pages").symlink_to(tmp_path)
    for folder in (tmp_path, tmp_path / "file"):
        with pytest.raises(SettingsError, match="--kv-cache-dir"):
            once(tiny_llama, folder)
