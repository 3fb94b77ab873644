"""LoRA adapters against PEFT, in PEFT's form and in llama.cpp's, on bases in both formats."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from octavo import LLM, SamplingParams
from octavo.model.errors import ModelError
from octavo.model.formats.adapters.adapter import low_rank_product
from octavo.model.loader import load_model
from octavo.model.plan.passes.quantize import weight_types
from octavo.model.weights.tensor import Tensor
from octavo.server.cli import app
from tests.support import adapters, tiny
from tests.support.adapters import write_adapter
from tests.support.backends import FLOAT_ERROR, all_logits
from tests.support.gguf_files import write_gguf
from tests.support.mock_hub import mock_hub

CONVERTED = sorted(path.stem for path in adapters.DATA.glob("*.gguf"))
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def load(model, *lora, quantization="none", **options):
    return load_model(str(model), quantization, kv_type="f32", lora=list(map(str, lora)), **options)


def error_against(name, model):
    """Returns the largest difference from PEFT, as a share of the spread."""
    expected = adapters.expected(name)
    return np.abs(all_logits(model.plan, adapters.TOKENS)[adapters.SAMPLE] - expected).max() / expected.std()


def write_base(folder, name, form):
    case = adapters.records()[name]["base"]
    return (
        write_gguf(folder / "base.gguf", case) if form == "gguf" else tiny.write_model(folder / "base", case)
    )


def edit_weights(folder, changes):
    """A value of None removes the tensor."""
    path = folder / "adapter_model.safetensors"
    save_file({name: each for name, each in (load_file(path) | changes).items() if each is not None}, path)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("name", adapters.records())
def test_an_adapter_matches_peft(tmp_path, name, form):
    model = load(write_base(tmp_path, name, form), write_adapter(tmp_path / "adapter", name))
    assert error_against(name, model) < FLOAT_ERROR


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_adapter_matches_peft(tmp_path, name, form):
    paths = [adapters.DATA / f"{name}.gguf"]
    shapes = adapters.records()[name]["shapes"]
    if any(".base_layer." in key for key in shapes):  # the base's weights, which the converter drops
        paths.insert(0, write_adapter(tmp_path / "base-weights", name))
        edit_weights(paths[0], {key: None for key in shapes if ".base_layer." not in key})
    model = load(write_base(tmp_path, name, form), *paths)
    assert error_against(name, model) < FLOAT_ERROR


def test_an_adapter_fits_a_gguf_whose_projections_are_fused(tmp_path):
    base = write_gguf(tmp_path / "base.gguf", "llama-biases+fused")
    assert error_against("biases", load(base, write_adapter(tmp_path / "adapter", "biases"))) < FLOAT_ERROR


def test_a_16_bit_gguf_is_not_rounded_again_without_quantization(tmp_path):
    base = write_gguf(tmp_path / "base.gguf", kind="F16")
    assert error_against("all-linear", load(base, write_adapter(tmp_path / "adapter"))) < FLOAT_ERROR


def test_adapters_add_up(tiny_llama, tmp_path):
    parts = [write_adapter(tmp_path / str(alpha), lora_alpha=alpha) for alpha in (1, 5)]
    assert error_against("all-linear", load(tiny_llama, *parts)) < FLOAT_ERROR
    assert error_against("all-linear", load(tiny_llama, parts[1])) > 0.01


def test_a_product_has_the_same_bits_however_its_rows_are_read():
    left, right = (tiny.seeded(str(shape)).standard_normal(shape) for shape in [(70, 300), (300, 96)])
    factors = (Tensor.from_array("", each.astype(np.float32)) for each in (left, right))
    product = low_rank_product("", *factors, 0.5, None)
    assert np.array_equal(product.read(0, 70), np.vstack([product.read(n, n + 1) for n in range(70)]))
    assert np.abs(product.values() - left @ right / 2).max() < 1e-4


def test_merging_comes_before_quantizing(tiny_llama, tmp_path):
    adapter = write_adapter(tmp_path)
    exact = load(tiny_llama, adapter).checkpoint.tensors["blk.0.attn_v.weight"]
    plan = load(tiny_llama, adapter, quantization="q4_0").plan
    (quantized,) = (tensor for tensor in plan.tensors() if tensor.name == exact.name)
    expected = gguf.quantize(exact.values(), gguf.GGMLQuantizationType.Q4_0)
    assert np.array_equal(quantized.read(0, quantized.rows), expected)


@pytest.mark.parametrize(("stored", "held"), [("Q4_0", {"Q4_0", "Q8_0"}), ("BF16", {"BF16", "F16"})])
def test_a_small_change_to_a_ggufs_weight_is_not_rounded_away(tmp_path, stored, held):
    base = write_gguf(tmp_path / "base.gguf", kind=stored)
    model = load(base, write_adapter(tmp_path / "adapter", "rslora"), quantization="auto")
    assert set(weight_types(model.plan)) == held
    assert any("held as Q8_0" in note for note in model.checkpoint.notes) == (stored == "Q4_0")


def test_an_adapter_on_one_expert_leaves_the_stack_in_one_type(tmp_path):
    adapter = write_adapter(tmp_path / "adapter", "experts")
    edit_weights(
        adapter, {key: None for key in adapters.records()["experts"]["shapes"] if ".1.w2" not in key}
    )
    tensors = load(write_gguf(tmp_path / "base.gguf", "mixtral", "Q4_0"), adapter).checkpoint.tensors
    assert [tensors[f"blk.0.ffn_{name}.0.weight"].type.name for name in ("up", "down")] == ["Q4_0", "Q8_0"]


def test_a_peft_folder_finds_its_base_and_brings_its_template(tiny_llama, tmp_path):
    folder = write_adapter(tmp_path / "tuned", base_model_name_or_path=str(tiny_llama), revision="main")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model = load(folder)
    assert error_against("all-linear", model) < FLOAT_ERROR
    assert (model.name, model.checkpoint.notes) == ("tuned", ["The adapter tuned is merged into tiny."])
    assert model.tokenizer.chat_templates == {"default": "{{ messages[0].content }}"}


def test_new_tokens_come_from_the_adapters_tokenizer(tmp_path):
    base = write_base(tmp_path, "new-tokens", "safetensors")
    folder = write_adapter(tmp_path / "tuned", "new-tokens")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"word{number}!" for number in range(50)])
    tokenizer.save(str(folder / "tokenizer.json"))
    model = load(base, folder)
    assert tokenizer.token_to_id("word49!") >= tiny.VOCAB_SIZE
    assert model.tokenizer.token_bytes[tokenizer.token_to_id("word49!")] == b"word49!"
    assert model.tokenizer.chat_templates == {"default": tiny.CHATML}
    assert model.tokenizer.end_tokens == load(base).tokenizer.end_tokens
    assert b"word49!" not in load(base, folder, tokenizer=str(base)).tokenizer.token_bytes


def test_a_repository_is_fetched_with_its_base_and_then_serves_offline(tiny_llama, tmp_path):
    folder = write_adapter(tmp_path / "tuned", base_model_name_or_path="owner/base", revision="v1")
    (folder / "optimizer.pt").touch()
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish("owner/base", tiny_llama, "v1")
        hub.publish("owner/tuned", folder)
        with pytest.raises(ModelError, match="not in the cache"):
            load(tiny_llama, "owner/tuned", downloads=False)
        load(tiny_llama, "owner/tuned")
        with pytest.raises(ModelError, match=r"needs its base model, owner/base: missing.*--lora"):
            load("owner/tuned", downloads=False)
        assert hub.fetched == ["adapter_config.json", "adapter_model.safetensors"]
        for downloads in (True, False):
            assert error_against("all-linear", load("owner/tuned", downloads=downloads)) < FLOAT_ERROR


def test_quantize_writes_the_merged_model_but_not_over_the_adapter(tiny_llama, tmp_path):
    adapter = tmp_path / "adapter.gguf"
    adapter.write_bytes((adapters.DATA / "all-linear.gguf").read_bytes())
    command = ["quantize", str(tiny_llama), "--lora", str(adapter)]
    assert CliRunner().invoke(app, [*command, str(tmp_path / "out.gguf")]).exit_code == 0
    plans = [load(tmp_path / "out.gguf").plan, load(tiny_llama, adapter, quantization="q8_0").plan]
    assert np.array_equal(*(all_logits(plan, adapters.TOKENS) for plan in plans))
    assert "is the adapter itself" in str(CliRunner().invoke(app, [*command, str(adapter)]).exception)


def test_the_bases_pages_on_disk_are_not_used(tiny_llama, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", "rslora")

    def cached_tokens(**settings):
        with LLM(tiny_llama, False, backend="numpy", kv_cache_dir=tmp_path / "pages", **settings) as llm:
            return llm.generate([tiny.tokens(40)], SamplingParams(max_tokens=1))[0].usage.cached_tokens

    assert [cached_tokens(), cached_tokens(lora=adapter), cached_tokens(lora=[adapter])] == [0, 0, 32]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "type is IA3"),
        ({"alora_invocation_tokens": [1, 2]}, "Activated LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4, needs a changed base"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
        ({"r": 4}, "has rank 2, but this file says 4"),
        ({"alpha_pattern": {"(": 1}}, "bad pattern"),
        ({"lora_alpha": "16"}, "lora_alpha must be a positive number"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(tiny_llama, tmp_path, settings, cause):
    with pytest.raises(ModelError, match=rf"adapter_config\.json: .*{cause}"):
        load(tiny_llama, write_adapter(tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q_PROJ}.lora_B.weight": None}, "lacks its other factor"),
        ({f"{Q_PROJ}.lora_B.weight": np.ones((128, 3), np.float32)}, r"shapes \[128, 3\] and \[2, 96\]"),
        ({f"{Q_PROJ}.lora_A.weight": np.ones((2, 64), np.float32)}, r"does not fit.*\[128, 64\]"),
        ({f"{Q_PROJ}.lora_A.weight": np.full((2, 96), np.nan, np.float32)}, "has a NaN"),
        ({f"{Q_PROJ}.lora_magnitude_vector": np.ones(128, np.float32)}, "lora_magnitude_vector is no part"),
        (
            {"base_model.model.score.weight": np.ones((2, 96), np.float32)},
            "score.weight, which the model lacks",
        ),
    ],
)
def test_weights_that_do_not_fit_are_named(tiny_llama, tmp_path, changes, cause):
    edit_weights(write_adapter(tmp_path), changes)
    with pytest.raises(ModelError, match=cause):
        all_logits(load(tiny_llama, tmp_path).plan, [1])


def test_the_wrong_kind_of_file_is_named(tiny_llama, tmp_path):
    converted = adapters.DATA / "all-linear.gguf"
    pickled = write_adapter(tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    for arguments, cause in [
        ([converted], "give its base as MODEL, and this file as --lora"),
        ([write_adapter(tmp_path / "orphan")], "missing setting base_model_name_or_path"),
        ([tiny_llama, write_gguf(tmp_path / "model.gguf")], "of type model, not an adapter"),
        ([tiny_llama, tiny_llama], "must have adapter_config.json"),
        ([tiny_llama, pickled], "pickled"),
        (
            [tiny.write_model(tmp_path / "qwen", "qwen2"), converted],
            "it is for llama, and the model is Qwen2",
        ),
    ]:
        with pytest.raises(ModelError, match=cause):
            load(*arguments)
