"""What is particular to Gemma 4: its published files, its shared layers and its mapped table."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from octavo.model.errors import ModelError
from octavo.model.formats.gguf.export import export
from octavo.model.loader import load_model
from octavo.model.plan.batch import Chunk
from octavo.model.plan.ops import Linear, Rows
from octavo.model.plan.passes.select_rows import select_rows_early
from octavo.model.weights.file_rows import FileRows
from tests.support import tiny
from tests.support.backends import FLOAT_ERROR, logit_error
from tests.support.engines import running
from tests.support.gguf_files import converted_tensors, write_gguf


@pytest.mark.parametrize(("case", "wrapper"), [("gemma4", "gemma4"), ("gemma4-dense", "gemma4_unified")])
def test_as_it_is_published(tmp_path, case, wrapper):
    """In a wrapper with towers, with `global_` sizes, and with keys for the layers that share them.

    Unless k = v, transformers ignores the count of global KV heads.
    """
    saved = tiny.families()[case]["config"]
    text = {key: value for key, value in saved.items() if key != "per_layer_config"}
    text |= {"global_head_dim": 64, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    tiny.write_model(tmp_path, case)
    tiny.write_json(tmp_path / "config.json", {"model_type": wrapper, "text_config": text})
    stored = load_file(tmp_path / "model.safetensors")
    weights = {name.replace("model.", "model.language_model.", 1): values for name, values in stored.items()}
    unused = ["model.embed_audio.embedding_projection.weight", "model.vision_embedder.patch_dense.weight"]
    if saved["num_kv_shared_layers"]:
        unused += [f"model.language_model.layers.3.self_attn.{each}.weight" for each in ("k_proj", "k_norm")]
    save_file(weights | dict.fromkeys(unused, np.zeros(3, np.float32)), tmp_path / "model.safetensors")
    assert logit_error(tmp_path, case) < FLOAT_ERROR


def test_a_gguf_may_have_keys_and_values_for_the_layers_that_share_them(tmp_path):
    queries, _ = converted_tensors("gemma4")["blk.4.attn_q.weight"]
    unused = np.ones((64, 96), np.float32)
    more = {
        "blk.3.attn_v.weight": unused,
        "blk.4.attn_q.weight": np.zeros_like(queries),
        "blk.4.attn_qkv.weight": np.concatenate([queries, unused]),
    }
    assert logit_error(write_gguf(tmp_path / "m.gguf", "gemma4", more_tensors=more), "gemma4") < FLOAT_ERROR


def test_a_text_starts_with_a_bos_though_the_tokenizer_adds_none(tmp_path):
    tokens = load_model(str(tiny.write_model(tmp_path, "gemma4"))).tokenizer.encode("hello")
    assert tokens == [0, *tiny.tokenizer().encode("hello").ids]


def test_a_prompt_skips_the_layers_that_share_and_their_inputs(tmp_path):
    plan = select_rows_early(load_model(str(tiny.write_model(tmp_path, "gemma4"))).plan)
    weights = [op.weight for op in plan.ops if isinstance(op, Linear) and op.out.rows is Rows.TOKENS]
    assert weights[-1].name == "model.layers.2.self_attn.v_proj.weight"
    assert [each.rows for each in weights if "per_layer_model_projection" in each.name] == [3 * 32]


def test_the_table_stays_mapped_when_the_rest_is_quantized(tmp_path, monkeypatch):
    read = FileRows.__call__
    names = set()
    monkeypatch.setattr(FileRows, "__call__", lambda rows, *span: names.add(rows.name) or read(rows, *span))
    with running(tiny.write_model(tmp_path, "gemma4"), backend="numpy", quantization="q4_0") as runtime:
        assert runtime.engine.backend.forward([Chunk([5, 6], 0, [0], 1, window_pages=[0])]).any()
    assert "model.embed_tokens.weight" in names
    assert "model.embed_tokens_per_layer.weight" not in names


def test_an_export_quantizes_the_table(tmp_path):
    export(
        load_model(str(tiny.write_model(tmp_path, "gemma4")), "q4_0"), tmp_path / "m.gguf", lambda *_: None
    )
    assert [table.type.name for table in load_model(str(tmp_path / "m.gguf")).plan.mapped_tensors()] == [
        "Q8_0"
    ]


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("gemma4", {"num_kv_shared_layers": 5}, "unsupported: every layer shares keys and values"),
        ("gemma4", {"num_kv_shared_layers": 3, "use_double_wide_mlp": False}, "no layer like it stores any"),
        ("gemma4", {"num_hidden_layers": 6}, "damaged: 6 layers have 5 layer types"),
        ("gemma4", {"num_hidden_layers": 10**9}, "unsupported: 1000000000 layers"),
        ("gemma4", {"attention_k_eq_v": True}, "no use for model.layers.2.self_attn.v_proj"),
        ("gemma4", {"enable_moe_block": True}, "missing tensor blk.0.ffn_down_exps.scale"),
        ("gemma4-dense", {"attention_k_eq_v": False}, "missing tensor blk.1.attn_v.weight"),
        ("gemma4-dense", {"use_bidirectional_attention": "all"}, "a decoder with bidirectional attention"),
    ],
)
def test_a_configuration_that_cannot_be_honoured_is_refused(tmp_path, case, changes, cause):
    tiny.edit_json(tiny.write_model(tmp_path, case) / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        load_model(str(tmp_path))
