"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts. GGUF calls both Llama."""

from octavo.model.families.decoders import llama
from octavo.model.families.family import Family, HuggingFaceSpec

FAMILIES = [
    Family(
        name="Mistral",
        model_type="mistral",
        build=llama.build,
        huggingface=HuggingFaceSpec(defaults={"sliding_window": 4096}),
        gguf=llama.GGUF,
    ),
    Family(
        name="Mixtral",
        model_type="mixtral",
        build=llama.build,
        huggingface=HuggingFaceSpec(
            defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5},
            tensor_names={
                "block_sparse_moe.gate": "ffn_gate_inp",
                "block_sparse_moe.experts.*.w1": "ffn_gate",
                "block_sparse_moe.experts.*.w2": "ffn_down",
                "block_sparse_moe.experts.*.w3": "ffn_up",
            },
        ),
        gguf=llama.GGUF,
    ),
]
