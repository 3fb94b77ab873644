"""Small random models against transformers."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from octavo.model.loader import load_model
from octavo.model.quantization import weight_types
from tests.support import gpus, tiny
from tests.support.backends import all_logits
from tests.support.gguf_files import write_gguf


def error(path, case, backend="numpy", quantization="none"):
    """The largest error, as a share of the logits' spread."""
    expected = np.load(tiny.GOLDEN / "families.npz")[case]
    actual = all_logits(load_model(str(path), quantization).plan, tiny.tokens(50), backend)
    return np.abs(actual[:, ::10] - expected).max() / expected.std()


FLOAT_ERROR = 0.005  # from keeping keys and values in float16


@pytest.mark.parametrize("backend", ["numpy", "cpu", pytest.param("webgpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", tiny.families())
def test_logits_match_transformers(tmp_path, case, backend):
    if backend == "webgpu":
        gpus.require()
    assert error(tiny.write_model(tmp_path, case), case, backend) < FLOAT_ERROR


@pytest.mark.parametrize("case", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_in_shards(tmp_path, case, dtype):
    assert error(tiny.write_model(tmp_path, case, dtype=dtype, shards=3), case, "cpu") < FLOAT_ERROR


def test_longrope_takes_its_short_factors_for_a_short_context(tmp_path):
    plan = load_model(str(tiny.write_model(tmp_path, "phi3-longrope")), "none").limited_to(30).plan
    expected = np.load(tiny.GOLDEN / "families.npz")["phi3-longrope.short"]
    assert np.abs(all_logits(plan, tiny.tokens(30))[:, ::10] - expected).max() < FLOAT_ERROR * expected.std()


def test_gemma_3_as_it_is_published(tmp_path):
    """With the old spelling of its two RoPEs, inside a model that also sees images."""
    saved = tiny.families()["gemma3"]
    old = {
        "rope_theta": 500.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    text = {k: v for k, v in saved["config"].items() if k not in ("rope_parameters", "layer_types")} | old
    tiny.write_json(
        tiny.write_model(tmp_path, "gemma3") / "config.json", {"model_type": "gemma3", "text_config": text}
    )
    weights = {
        f"language_model.{name}": tiny.weight(name, shape, "gemma") for name, shape in saved["shapes"].items()
    }
    save_file(weights | {"vision_tower.head.weight": np.zeros(3, np.float32)}, tmp_path / "model.safetensors")
    assert error(tmp_path, "gemma3") < FLOAT_ERROR


@pytest.mark.parametrize("case", ["llama-linear-rope", "llama-llama3-rope", "llama-yarn", "phi3-longrope"])
def test_the_old_spelling_of_rope_scaling(tmp_path, case):
    path = tiny.write_model(tmp_path, case) / "config.json"
    scaling = json.loads(path.read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    tiny.edit_json(path, rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
    assert error(tmp_path, case) < FLOAT_ERROR


def test_json_with_a_bom_and_crlf(tmp_path):
    for path in tiny.write_model(tmp_path).glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert error(tmp_path, "llama") < FLOAT_ERROR


@pytest.mark.parametrize(
    ("case", "quantization", "types"),
    [
        ("llama", "auto", ["Q8_0"]),
        ("llama", "q4_0", ["Q4_0", "Q8_0"]),
        ("llama", "none", ["F32"]),
        ("bert", "auto", ["F32"]),
        ("mixtral", "auto", ["Q8_0", "F16"]),
        ("gpt2", "auto", ["Q8_0", "F16", "F32"]),
        ("gpt2-odd-sizes", "auto", ["F32", "F16"]),  # no row is whole blocks
    ],
)
def test_quantization_chooses_the_types(tmp_path, case, quantization, types):
    assert weight_types(load_model(str(tiny.write_model(tmp_path, case)), quantization).plan) == types


@pytest.mark.parametrize("case", ["llama", "llama-biases", "llama-linear-rope", "gpt2"])
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_gguf(tmp_path, case, kind):
    assert error(write_gguf(tmp_path / "model", case, kind), case) < FLOAT_ERROR


@pytest.mark.parametrize("case", ["llama", "gpt2"])
def test_a_quantized_gguf_runs_as_stored(tmp_path, case):
    plan = load_model(str(write_gguf(tmp_path / "model.gguf", case, "Q4_0"))).plan
    assert weight_types(plan) == ["Q4_0"]
    expected, actual = (all_logits(plan, tiny.tokens(50), backend) for backend in ("numpy", "cpu"))
    assert np.abs(actual - expected).mean() < 0.03 * expected.std()  # from rounding the inputs to int8
