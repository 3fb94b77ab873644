"""DistilBERT: BERT with no token types, and with a ReLU in its classifier."""

from octavo.model.families.encoders import bert
from octavo.model.families.family import Family, HuggingFaceSpec
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    return bert.build(checkpoint, has_token_types=False, pooler_activation="relu")


FAMILIES = [
    Family(
        name="DistilBERT",
        model_type="distilbert",
        build=build,
        huggingface=HuggingFaceSpec(
            classifies=True,
            spellings={
                "dim": "hidden_size",
                "hidden_dim": "intermediate_size",
                "n_heads": "num_attention_heads",
                "n_layers": "num_hidden_layers",
                "activation": "hidden_act",
            },
            fix_config=lambda config: {"layer_norm_eps": 1e-12},  # transformers reads no setting for it
            ignored_tensors=(r"^vocab_(transform|layer_norm|projector)\.",),  # the head for pretraining
            prefixes=("distilbert",),
            tensor_names={
                "embeddings.word_embeddings": "token_embd",
                "embeddings.position_embeddings": "position_embd",
                "embeddings.LayerNorm": "token_embd_norm",
                "attention.q_lin": "attn_q",
                "attention.k_lin": "attn_k",
                "attention.v_lin": "attn_v",
                "attention.out_lin": "attn_output",
                "sa_layer_norm": "attn_output_norm",
                "ffn.lin1": "ffn_up",
                "ffn.lin2": "ffn_down",
                "output_layer_norm": "layer_output_norm",
                "pre_classifier": "cls",
                "classifier": "cls.output",
            },
        ),
        gguf=bert.GGUF,
    )
]
