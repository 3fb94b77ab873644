"""OLMo 2: Llama with each norm after its part instead of before it, and a norm over all of Q and of K."""

from octavo.model.errors import ModelError
from octavo.model.families.family import Family, GgufSpec, HuggingFaceSpec
from octavo.model.families.layers import LayerBuilder
from octavo.model.families.rope import read_rope
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint


def build(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    if config.optional_size("sliding_window"):  # GGUF gives OLMo 3 this architecture's name too
        raise ModelError(config.source, "unsupported: an OLMo with a sliding window, as OLMo 3 has")
    eps = config.number("rms_norm_eps", 1e-5)
    layers = LayerBuilder(checkpoint, eps=eps, centered=False, activation="silu")
    rope = read_rope(checkpoint, layers.head_size)
    x = layers.embed_tokens()
    for n in range(layers.count):
        attended = layers.attention(x, n, rope=rope, norm_across_heads=True)
        x = layers.ops.add(x, layers.norm(attended, f"blk.{n}.post_attention_norm"))
        fed_forward = layers.feed_forward(x, n, gated=True)
        x = layers.ops.add(x, layers.norm(fed_forward, f"blk.{n}.post_ffw_norm"))
    return layers.logits(x)


FAMILIES = [
    Family(
        name="OLMo 2",
        model_type="olmo2",
        build=build,
        huggingface=HuggingFaceSpec(
            tensor_names={
                "post_attention_layernorm": "post_attention_norm",
                "post_feedforward_layernorm": "post_ffw_norm",
            }
        ),
        gguf=GgufSpec(architecture="olmo2"),
    )
]
