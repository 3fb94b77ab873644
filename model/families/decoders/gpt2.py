"""GPT-2: LayerNorm, learned positions, biases and GELU."""

from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F32


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    eps = config.number("layer_norm_eps", 1e-5)
    layers = LayerBuilder(checkpoint, eps=eps, centered=True, activation="gelu_new")
    x = layers.ops.add(layers.embed_tokens(), layers.embed_positions())
    for n in range(layers.count):
        scale = layers.head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= n + 1
        x = layers.ops.add(x, layers.attention(layers.norm(x, f"blk.{n}.attn_norm"), n, scale=scale))
        x = layers.ops.add(x, layers.feed_forward(layers.norm(x, f"blk.{n}.ffn_norm"), n, gated=False))
    # A few of the head's inputs are hundreds of times the rest, and rounding to int8 would drown the rest.
    return layers.logits(x, sensitive=True)


def _transpose_conv1d(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Transposes the layers' matrices, since transformers' Conv1D stores them as [inputs, outputs]."""
    transposed = {
        name: (tensor if tensor.type.is_float else tensor.converted(F32)).transposed()
        for name, tensor in tensors.items()
        if ".c_" in tensor.name and len(tensor.shape) == 2
    }
    return tensors | transposed


FAMILIES = [
    Family(
        name="GPT-2",
        model_type="gpt2",
        build=build,
        huggingface=HuggingFaceSpec(
            spellings={
                "n_embd": "hidden_size",
                "n_head": "num_attention_heads",
                "n_inner": "intermediate_size",
                "n_layer": "num_hidden_layers",
                "n_positions": "max_position_embeddings",
                "activation_function": "hidden_act",
                "layer_norm_epsilon": "layer_norm_eps",
            },
            ignored_tensors=(r"\.attn\.(masked_)?bias$",),  # masks, which older versions saved
            tensor_names={
                "wte": "token_embd",
                "wpe": "position_embd",
                "ln_1": "attn_norm",
                "attn.c_attn": "attn_qkv",
                "attn.c_proj": "attn_output",
                "ln_2": "ffn_norm",
                "mlp.c_fc": "ffn_up",
                "mlp.c_proj": "ffn_down",
                "ln_f": "output_norm",
            },
            fix_tensors=_transpose_conv1d,
        ),
        gguf=GgufSpec(architecture="gpt2"),
    )
]
