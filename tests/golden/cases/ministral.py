"""Ministral 3, and the multimodal models that hold it or Mistral."""

from tests.golden.case import SMALL, Case, rope

# Queries are scaled from position 16 on.
YARN = {"factor": 16.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.4}
MINISTRAL = SMALL | rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0)
TOWER = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 16,
}


def wrapped(text_config, **options):
    settings = {"text_config": text_config, "vision_config": TOWER}
    return Case(
        "mistral3", settings, auto_class="AutoModelForImageTextToText", backends=("numpy",), **options
    )


CASES = {
    "ministral3": Case("ministral3", MINISTRAL, defaults={}),
    "mistral3": wrapped(MINISTRAL | {"model_type": "ministral3", "tie_word_embeddings": True}),
    "mistral3-small": wrapped(
        SMALL | rope("default") | {"model_type": "mistral", "sliding_window": None}, export="differs"
    ),
}
