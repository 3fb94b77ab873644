"""octavo quantize"""

import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
from tokenizers import processors

from octavo.model.errors import ModelError
from octavo.model.families import FAMILIES
from octavo.model.formats.gguf import keys
from octavo.model.formats.gguf.export import export
from octavo.model.loader import load_model
from octavo.model.weights.checkpoint import Readout
from tests.golden.cases import CASES
from tests.support import tiny
from tests.support.backends import FLOAT_ERROR, all_logits, logit_error
from tests.support.gguf_files import case_of, converted, converted_tensors, settings_of, write_gguf
from tests.support.real import SMOLLM, TEXTS

AS_CONVERTED = [name for name, case in CASES.items() if name in converted() and case.export == "as converted"]


@pytest.mark.parametrize("case", tiny.families())
def test_the_file_is_the_same_model_or_is_not_written(tmp_path, case):
    model = load_model(str(tiny.write_model(tmp_path / "source", case)), "q4_0", kv_type="f32")
    path = tmp_path / "out.gguf"
    if CASES[case].export == "refused":
        with pytest.raises(ModelError, match=r"GGUF (cannot state|has no architecture)"):
            export(model, path, lambda *_: None)
        assert [each.name for each in tmp_path.iterdir()] == ["source"]
        return
    export(model, path, lambda *_: None)
    written = load_model(str(path), kv_type="f32")
    expected, actual = (all_logits(each.plan, tiny.tokens(30)) for each in (model, written))
    assert np.abs(actual - expected).max() < FLOAT_ERROR * expected.std()  # settings are rounded to float32
    assert [written.tokenizer.encode(text) for text in TEXTS] == [
        model.tokenizer.encode(text) for text in TEXTS
    ]


def exported(source, path):
    export(load_model(str(source), "none"), path, lambda *_: None)
    return gguf.GGUFReader(path)


@pytest.mark.parametrize("case", AS_CONVERTED)
def test_the_file_is_what_the_converter_of_llama_cpp_writes(tmp_path, case):
    """Reading it back cannot show a mistake that the reader shares."""
    reader = exported(tiny.write_model(tmp_path, case), tmp_path / "out.gguf")
    expected = converted_tensors(case)
    shapes = {name: data.shape for name, (data, _) in expected.items()}
    assert {tensor.name: tensor.data.shape for tensor in reader.tensors} == shapes
    for tensor in reader.tensors:
        np.testing.assert_allclose(tensor.data, expected[tensor.name][0], rtol=1e-6, err_msg=tensor.name)
    settings = settings_of(reader)
    unneeded = (".vocab_size", ".yarn_attn_factor", *CASES[case].export_omits)
    for key, value in converted()[case]["settings"].items():
        if not key.endswith(unneeded):
            assert settings.get(key) == (pytest.approx(value) if type(value) is float else value), key


def test_a_tensor_that_llama_cpp_lacks_is_refused(tmp_path, tiny_llama, monkeypatch):
    llama = FAMILIES["llama"]
    spec = replace(llama.gguf, unwritable_tensors=(r"1\.attn_v\.",))
    monkeypatch.setitem(FAMILIES, "llama", replace(llama, gguf=spec))
    with pytest.raises(ModelError, match=r"GGUF cannot state model\.layers\.1\.self_attn\.v_proj\.weight"):
        exported(tiny_llama, tmp_path / "out.gguf")


def test_a_file_that_would_lose_the_last_ops_is_refused(tmp_path, monkeypatch):
    monkeypatch.delitem(keys.SETTINGS, "final_logit_softcapping")
    tiny.edit_json(tiny.write_model(tmp_path, "gemma3") / "config.json", final_logit_softcapping=3.0)
    with pytest.raises(ModelError, match="GGUF cannot state the settings of its Scale op"):
        exported(tmp_path, tmp_path / "out.gguf")


def test_a_yarn_magnitude_is_stated_so_that_llama_cpp_applies_it(tmp_path):
    """llama.cpp multiplies 1 + 0.1 ln(factor) by attn_factor, and ignores yarn_attn_factor."""
    settings = settings_of(
        exported(tiny.write_model(tmp_path, "llama-yarn-magnitude"), tmp_path / "out.gguf")
    )
    assert settings["llama.rope.scaling.attn_factor"] * (1 + 0.1 * np.log(4)) == pytest.approx(0.9)
    assert "llama.rope.scaling.yarn_attn_factor" not in settings


def test_a_granite_states_the_scales_that_its_configuration_left_out(tmp_path):
    config = tiny.write_model(tmp_path, "granite") / "config.json"
    tiny.edit_json(config, attention_multiplier=None, logits_scaling=None)
    settings = settings_of(exported(tmp_path, tmp_path / "out.gguf"))
    assert settings["granite.attention.scale"] == settings["granite.logit_scale"] == 1


@pytest.mark.parametrize("case", ["llama-biases+fused", "qwen3-moe", "llama-yarn", "phi3-longrope"])
def test_a_gguf_can_be_the_source(tmp_path, case):
    exported(write_gguf(tmp_path / "source.gguf", case), tmp_path / "out.gguf")
    assert logit_error(tmp_path / "out.gguf", case_of(case)) < FLOAT_ERROR


def with_post_processor(folder, processor):
    tokenizer = tiny.tokenizer()
    tokenizer.post_processor = processor
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_special_tokens_that_gguf_cannot_state_are_refused(tmp_path):
    template = processors.TemplateProcessing(single="$A x x", special_tokens=[("x", 1)])
    source = with_post_processor(tiny.write_model(tmp_path, "roberta"), template)
    with pytest.raises(ModelError, match="GGUF cannot state the special tokens"):
        exported(source, tmp_path / "out.gguf")


def test_a_roberta_keeps_its_token_type_and_the_form_of_its_pairs(tmp_path):
    processor = processors.RobertaProcessing(("<|im_end|>", 2), ("<|endoftext|>", 0))
    source = with_post_processor(tiny.write_model(tmp_path, "xlm-roberta-classifier"), processor)
    reader = exported(source, tmp_path / "out.gguf")
    assert reader.fields[gguf.Keys.Tokenizer.TOKEN_TYPE_COUNT].contents() == 1
    a, b = map(tiny.tokenizer().token_to_id, "ab")
    written = load_model(str(tmp_path / "out.gguf"))
    framed = written.tokenizer.encode_for_pooling("a", "b")
    assert framed == ([0, a, 2, 2, b, 2], [range(1, 2), range(4, 5)], None)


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
    tiny.edit_json(tmp_path / "tokenizer_config.json", add_eos_token=True, model_max_length=99)
    tiny.write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 77})
    tiny.write_json(tmp_path / "modules.json", [{"type": "Pooling", "path": "pool"}])
    (tmp_path / "pool").mkdir()
    tiny.write_json(tmp_path / "pool/config.json", {"pooling_mode_lasttoken": True})
    export(load_model(str(tmp_path)), tmp_path / "out.gguf", lambda *_: None)
    for model in (load_model(str(tmp_path)), load_model(str(tmp_path / "out.gguf"))):
        assert model.checkpoint.readout == Readout(
            "last", normalized=False, score_activation="none", max_seq_length=77
        )
        assert (model.plan.generates, model.tokenizer.encode_for_pooling("a")[0][1:]) == (False, [2])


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
