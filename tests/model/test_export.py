"""octavo quantize"""

import subprocess
import sys

import gguf
import numpy as np
import pytest

from octavo.model.checkpoint import Readout
from octavo.model.errors import ModelError
from octavo.model.export import export
from octavo.model.loader import load_model
from tests.support import tiny
from tests.support.backends import all_logits
from tests.support.real import SMOLLM, TEXTS

BEYOND_GGUF = ["gpt2-odd-sizes", "gemma2-scalar", "qwen3-moe-mixed"]


@pytest.mark.parametrize("case", tiny.families())
def test_the_file_is_the_same_model_or_is_not_written(tmp_path, case):
    model, path = load_model(str(tiny.write_model(tmp_path / "source", case)), "q4_0"), tmp_path / "out.gguf"
    if case in BEYOND_GGUF:
        with pytest.raises(ModelError, match="GGUF cannot state"):
            export(model, path, lambda *_: None)
        assert [each.name for each in tmp_path.iterdir()] == ["source"]
        return
    export(model, path, lambda *_: None)
    written = load_model(str(path))
    expected, actual = (all_logits(each.plan, tiny.tokens(30)) for each in (model, written))
    assert np.abs(actual - expected).max() < 0.005 * expected.std()  # settings are rounded to float32
    assert [written.tokenizer.encode(text) for text in TEXTS] == [
        model.tokenizer.encode(text) for text in TEXTS
    ]


def test_an_interrupted_write_leaves_the_old_file(tmp_path, tiny_llama):
    def interrupt(done, total):
        raise KeyboardInterrupt

    (tmp_path / "out.gguf").write_text("GGUF, old")
    with pytest.raises(KeyboardInterrupt):
        export(load_model(str(tiny_llama)), tmp_path / "out.gguf", interrupt)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("out.gguf", "GGUF, old")]


def test_a_file_of_the_source_is_never_replaced(tmp_path):
    with pytest.raises(ModelError, match="exists, and is not a whole GGUF"):
        export(load_model(str(tiny.write_model(tmp_path))), tmp_path / "model.safetensors", lambda *_: None)


def test_how_a_model_is_read_out_survives(tmp_path):
    config = tiny.write_model(tmp_path) / "config.json"
    tiny.edit_json(config, tie_word_embeddings=False, problem_type="regression")
    tiny.edit_json(tmp_path / "tokenizer_config.json", add_eos_token=True)
    tiny.write_json(tmp_path / "modules.json", [{"type": "Pooling", "path": "pool"}])
    (tmp_path / "pool").mkdir()
    tiny.write_json(tmp_path / "pool/config.json", {"pooling_mode_lasttoken": True})
    export(load_model(str(tmp_path)), tmp_path / "out.gguf", lambda *_: None)
    for model in (load_model(str(tmp_path)), load_model(str(tmp_path / "out.gguf"))):
        assert model.checkpoint.readout == Readout("last", normalized=False, squash="none")
        assert (model.plan.generates, model.tokenizer.encode_whole("a")[0][1:]) == (False, [2])


def test_the_command(tmp_path):
    def quantize(model, out):
        command = [sys.executable, "-m", "octavo", "quantize", model, out, "--type", "q4_0"]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    path = tmp_path / "out.gguf"
    assert quantize(SMOLLM, path).returncode == 0
    reader = gguf.GGUFReader(path)
    assert reader.fields["tokenizer.ggml.pre"].contents() == "smollm"
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "Q4_0", "Q8_0"}
    assert "is the model itself" in quantize(path, path).stderr
    assert "cannot be written: No such file" in quantize(path, tmp_path / "no/out.gguf").stderr
