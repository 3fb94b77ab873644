"""The encoders as their authors publish them, and what Octavo refuses of them and of their modules."""

import pytest

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.export import export
from octavo.model.loader import load_model
from tests.golden.cases.encoders import NO, OTHER_MODULES, YES
from tests.support import tiny
from tests.support.backends import FLOAT_ERROR, logit_error
from tests.support.gguf_files import write_gguf
from tests.support.modules import MEAN, NORMALIZE, dense, write_modules

NOMIC_NAMES = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "layer_norm_eps": "layer_norm_epsilon",
}
TANH = dense(96, 40, "Tanh", True)


def test_nomic_bert_with_the_settings_of_its_authors_code(tmp_path):
    saved = tiny.families()["nomic-bert"]["config"]
    unstated = ("rope_parameters", "hidden_act", "head_dim", "max_position_embeddings")
    config = {NOMIC_NAMES.get(key, key): value for key, value in saved.items() if key not in unstated}
    tiny.write_json(
        tiny.write_model(tmp_path, "nomic-bert") / "config.json", config | {"rotary_emb_base": 500}
    )
    assert logit_error(tmp_path, "nomic-bert") < FLOAT_ERROR
    assert load_model(str(tmp_path)).plan.context_length == 2048  # n_positions is 8,192
    tiny.edit_json(tmp_path / "config.json", prenorm=True)
    with pytest.raises(ModelError, match="unsupported: a nomic-bert with prenorm"):
        load_model(str(tmp_path))


def test_modernbert_with_its_head_for_pretraining_and_the_old_spelling_of_its_ropes(tmp_path):
    old = {"global_rope_theta": 500.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 3}
    config = tiny.write_model(tmp_path, "modernbert") / "config.json"
    tiny.edit_json(config, rope_parameters=None, layer_types=None, **old)
    head = {"head.dense.weight": (96, 96), "head.norm.weight": (96,), "decoder.bias": (tiny.VOCAB_SIZE,)}
    tiny.write_weights(tmp_path, tiny.families()["modernbert"]["shapes"] | head, "modernbert")
    assert logit_error(tmp_path, "modernbert") < FLOAT_ERROR
    assert load_model(str(tmp_path)).label_count == 0


def test_an_embeddinggemma_that_was_converted_without_its_dense_modules_says_so(tmp_path):
    assert load_model(str(write_gguf(tmp_path / "whole.gguf", "embeddinggemma"))).checkpoint.notes == []
    (note,) = load_model(str(write_gguf(tmp_path / "bare.gguf", "embeddinggemma+bare"))).checkpoint.notes
    assert "--sentence-transformers-dense-modules" in note


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([MEAN, ("LayerNorm", None)], "unsupported module LayerNorm"),
        ([TANH, MEAN], "must follow Pooling"),
        ([MEAN, NORMALIZE, TANH], "precede Normalize"),
        ([MEAN, dense(96, 40, "Softplus", True)], "unsupported activation softplus"),
        ([MEAN, dense(90, 40, "Tanh", True)], r"has shape \[40, 90\]"),
        ([MEAN, ("Dense", TANH[1] | {"use_residual": True})], "residual"),
        ([MEAN, ("Dense", TANH[1] | {"module_output_name": "scores"})], "module_output_name is scores"),
    ],
)
def test_modules_that_octavo_would_not_apply_as_listed_are_refused(tmp_path, modules, cause):
    with pytest.raises(ModelError, match=cause):
        load_model(str(write_modules(tiny.write_model(tmp_path, "bert"), *modules)))


def test_a_dense_module_that_lacks_its_weights_is_refused(tmp_path):
    write_modules(tiny.write_model(tmp_path, "bert"), MEAN, dense(96, 40, "Tanh", False))
    tiny.edit_json(tmp_path / "2_Dense/config.json", bias=True)
    with pytest.raises(ModelError, match=r"must be linear\.bias and linear\.weight"):
        load_model(str(tmp_path))
    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"2_Dense/model\.safetensors.*missing"):
        load_model(str(tmp_path))


@pytest.mark.parametrize("case", ["bert", "embeddinggemma"])
def test_dense_modules_that_llama_cpp_would_not_apply_are_not_exported(tmp_path, case):
    model = load_model(str(write_modules(tiny.write_model(tmp_path, case), *OTHER_MODULES)))
    with pytest.raises(ModelError, match="GGUF cannot state its Dense modules"):
        export(model, tmp_path / "out.gguf", lambda *_: None)


@pytest.mark.parametrize(
    ("folder", "label_count"),
    [("model", 0), ("Qwen3-Reranker-4B", 1), ("models--Qwen--Qwen3-Reranker-4B/snapshots/0123", 1)],
)
def test_a_reranker_is_told_by_its_name(tmp_path, folder, label_count):
    folder = tiny.write_model(tmp_path / folder, "qwen3-reranker")
    tiny.edit_json(folder / "config.json", _name_or_path=None)
    model = load_model(str(folder))
    assert (model.label_count, model.plan.generates) == (label_count, True)


def test_the_name_alone_does_not_refuse_a_model_that_cannot_say_yes_or_no(tmp_path):
    model = load_model(str(tiny.write_model(tmp_path / "qwen3-reranker-teacher", "qwen3")))
    assert (model.label_count, model.plan.generates) == (0, True)


def test_the_name_alone_does_not_refuse_a_model_with_no_lm_head(tmp_path):
    folder = tiny.write_model(tmp_path / "qwen3-reranker-backbone", "qwen3-reranker")
    tiny.edit_json(folder / "config.json", tie_word_embeddings=False, architectures=["Qwen3Model"])
    model = load_model(str(folder))
    assert (model.label_count, model.plan.generates) == (0, False)


def test_a_reranker_with_an_lm_head_of_its_own_scores_by_that(tmp_path):
    case = "qwen3-reranker"
    tiny.edit_json(tiny.write_model(tmp_path, case) / "config.json", tie_word_embeddings=False)
    shape = (tiny.VOCAB_SIZE, 96)
    tiny.write_weights(tmp_path, tiny.families()[case]["shapes"] | {"lm_head.weight": shape}, case)
    plan = load_model(str(tmp_path)).plan
    head = tiny.weight("lm_head.weight", shape)
    assert plan.label_head.ops[0].weight.values().tolist() == [(head[YES] - head[NO]).tolist()]


def test_a_decoder_that_scores_after_an_unknown_prompt_is_refused(tmp_path):
    scoring = ("LogitScore", {"true_token_id": YES, "false_token_id": NO})
    with pytest.raises(ModelError, match="knows only Qwen3-Reranker's prompt"):
        load_model(str(write_modules(tiny.write_model(tmp_path, "qwen3"), scoring)))
