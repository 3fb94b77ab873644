"""What `octavo show` says of models whose layers differ. Expected values follow from a case's settings."""

import math

import pytest

from octavo.model.loader import load_model
from octavo.server.cli.model_info import format_model_info, model_info
from tests.support import tiny
from tests.support.gguf_files import write_gguf

KV_BYTES = 2 * 2 * 32 * 2  # of one token in one layer: k and v, two heads of 32, in f16


def info_of(path):
    return model_info(load_model(str(path), "none"))


def rows_of(info):
    return [" ".join(line.split()) for line in format_model_info(info).splitlines()]


def saved_parameters(case, part=""):
    return sum(math.prod(shape) for name, shape in tiny.families()[case]["shapes"].items() if part in name)


@pytest.mark.parametrize("write", [tiny.write_model, write_gguf])
def test_a_hybrid_model_with_experts(tmp_path, write):
    case = "qwen3_5_moe"
    info = info_of(write(tmp_path / "model", case))
    total = saved_parameters(case)
    active = total - saved_parameters(case, ".experts.") * 3 // 5
    assert {
        f"Parameters {total:,}, of which a token uses {active:,}",
        "Shape 3 layers of width 96",
        "Layers 2 × Gated DeltaNet",
        "1 × attention: 4 heads of 32, 2 for KV",
        "Experts 2 of 5 for a token, in 3 of the layers",
    } <= set(rows_of(info))
    assert len(info["layer_kinds"]) == 2
    state_floats = 6 * 16 * 16 + 2 * (2 + 2 + 6) * 16  # a matrix for each value head, and two earlier inputs
    assert (info["full_kv_bytes_per_token"], info["state_bytes"]) == (KV_BYTES, 2 * 4 * state_floats)


def test_windows_shared_layers_and_a_mapped_table(tmp_path):
    info = info_of(tiny.write_model(tmp_path, "gemma4"))
    assert {
        f"Weights F32, {4e-6 * saved_parameters('gemma4'):.1f} MB as read, of which 0.2 MB stays on disk",
        "Layers 2 × attention in a window of 13: 4 heads of 32, 2 for KV",
        "1 × attention: 4 heads of 64, 2 for KV",
        "1 × attention in a window of 13: 4 heads of 32, with an earlier layer's KV",
        "1 × attention: 4 heads of 64, with an earlier layer's KV",
        "KV cache 0.5 MB for 1,000 tokens in f16, 6.7 kB for a sequence's windows",
    } <= set(rows_of(info))
    assert info["mapped_bytes"] == 4 * saved_parameters("gemma4", "embed_tokens_per_layer")
    assert (info["window_bytes"], info["kv_bytes_per_token"]) == (2 * 13 * KV_BYTES, 4 * KV_BYTES)


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        ("lfm2", {"short convolution": 2, "attention": 1}),
        ("nemotron-h", {"Mamba-2": 2, "attention": 1, "feed-forward alone": 1}),
    ],
)
def test_every_layer_is_of_one_kind(tmp_path, case, kinds):
    info = info_of(tiny.write_model(tmp_path, case))
    assert {each["kind"]: each["count"] for each in info["layer_kinds"]} == kinds


def test_an_encoders_window_reaches_both_ways_and_frees_nothing(tmp_path):
    info = info_of(tiny.write_model(tmp_path, "modernbert"))
    radius = tiny.families()["modernbert"]["config"]["local_attention"] // 2
    assert {kind["window"] for kind in info["layer_kinds"]} == {None, 2 * radius + 1}
    assert info["window_bytes"] == 0
