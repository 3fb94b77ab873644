"""What is particular to gpt-oss: its experts in MXFP4, and the YaRN that its files may leave unsaid."""

from contextlib import closing

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.export import export
from octavo.model.loader import load_model, start_backend
from octavo.model.plan.batch import Chunk
from octavo.model.plan.passes.quantize import weight_types
from tests.support import tiny
from tests.support.backends import FLOAT_ERROR, logit_error, one_sequence
from tests.support.gguf_files import converted_tensors, settings_of, write_gguf

MXFP4 = "gpt-oss-mxfp4"
DOWN = "model.layers.0.mlp.experts.down_proj"
TRUNCATE = "{arch}.rope.scaling.yarn_truncate"


def test_blocks_and_scales_become_the_converters_bytes(tmp_path):
    tensors = load_model(str(tiny.write_model(tmp_path, MXFP4))).checkpoint.tensors
    for part in ("gate", "up", "down"):
        stack, kind = converted_tensors(MXFP4)[f"blk.0.ffn_{part}_exps.weight"]
        assert kind is gguf.GGMLQuantizationType.MXFP4
        for expert, expected in enumerate(stack):
            assert np.array_equal(tensors[f"blk.0.ffn_{part}.{expert}.weight"].read(3, 30), expected[3:30])


@pytest.mark.parametrize(("quantization", "others"), [("auto", {"Q8_0"}), ("q4_0", {"Q4_0", "Q8_0"})])
def test_quantization_leaves_mxfp4_as_it_is(tmp_path, quantization, others):
    plan = load_model(str(tiny.write_model(tmp_path, MXFP4)), quantization).plan
    assert set(weight_types(plan)) == {"MXFP4", "F16", "F32", *others}  # the floats are the router and biases


def test_mxfp4_stays_close_on_the_cpu_back_end(tmp_path):
    """Four matmuls round their inputs to int8, by about 0.6% each. The bound is five times their RMS sum.

    tests/model/backends/test_experts.py holds the same kernels to 1e-5, on inputs that need no rounding.
    """
    assert FLOAT_ERROR < logit_error(write_gguf(tmp_path / "model.gguf", MXFP4), MXFP4, "cpu") < 0.06


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_the_last_experts_may_have_no_rows_to_run_on(tmp_path, backend):
    """They run only on the rows whose logits are wanted, and a prompt's first chunk has none."""
    plan = load_model(str(tiny.write_model(tmp_path, "gpt-oss")), "none", kv_type="f32").plan
    capacity = one_sequence(50)
    pages = range(capacity.pages)
    tokens = tiny.tokens(50)
    with closing(start_backend(backend, plan, capacity, threads=2)) as started:
        assert len(started.forward([Chunk(tokens[:30], 0, pages, 0)])) == 0
        logits = started.forward([Chunk(tokens[30:], 30, pages, 2)])[:, ::10]
    expected = tiny.expected("gpt-oss")
    assert np.abs(logits - expected[-2:]).max() < FLOAT_ERROR * expected.std()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (f"{DOWN}_scales", None, f"missing the scales of tensor {DOWN}_blocks"),
        (f"{DOWN}_scales", lambda scales: scales[:, 1:], "are not a stack of MXFP4"),
        (f"{DOWN}_scales", lambda scales: scales.astype(np.float32), "are not a stack of MXFP4"),
        (f"{DOWN}_blocks", lambda blocks: blocks[..., :8], "are not a stack of MXFP4"),
        (f"{DOWN}_blocks", None, f"unsupported type U8 of tensor {DOWN}_scales"),
        (f"{DOWN}_bias", np.ravel, f"tensor {DOWN}_bias has shape"),
        (f"{DOWN}_bias", None, "missing tensor blk.0.ffn_down_exps.bias"),
        ("model.layers.0.self_attn.sinks", None, "missing tensor blk.0.attn_sinks.weight"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, name, change, cause):
    path = tiny.write_model(tmp_path, MXFP4) / "model.safetensors"
    tensors = load_file(path)
    original = tensors.pop(name)
    save_file(tensors | ({name: change(original).copy()} if change else {}), path)
    with pytest.raises(ModelError, match=cause):
        load_model(str(tmp_path))


def test_yarn_is_not_truncated_unless_a_gguf_says_so(tmp_path):
    unsaid = write_gguf(tmp_path / "unsaid.gguf", "gpt-oss", **{TRUNCATE: None})
    truncated = write_gguf(tmp_path / "truncated.gguf", "gpt-oss", **{TRUNCATE: True})
    assert logit_error(unsaid, "gpt-oss") < FLOAT_ERROR < logit_error(truncated, "gpt-oss")


def test_the_published_spelling_of_the_configuration(tmp_path):
    config = dict(tiny.families()["gpt-oss"]["config"])
    scaling = dict(config.pop("rope_parameters"))
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    tiny.write_json(tiny.write_model(tmp_path, "gpt-oss") / "config.json", config)
    assert logit_error(tmp_path, "gpt-oss") < FLOAT_ERROR


def test_an_export_keeps_the_truncation_that_transformers_assumes(tmp_path):
    rope = tiny.families()["gpt-oss"]["config"]["rope_parameters"] | {"truncate": None}
    tiny.edit_json(tiny.write_model(tmp_path, "gpt-oss") / "config.json", rope_parameters=rope)
    export(load_model(str(tmp_path), "none"), tmp_path / "out.gguf", lambda *_: None)
    assert settings_of(gguf.GGUFReader(tmp_path / "out.gguf"))[TRUNCATE.format(arch="gpt-oss")] is True
