"""Models that see: one for each tower, and for each way in which a decoder takes its rows."""

from functools import partial

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.golden.case import EPSILON, SMALL, TOKEN_IDS, Case, Conversion, Sight, rope
from tests.golden.cases import gemma4, qwen3_5
from tests.golden.cases.decoders import GEMMA, LAYERED_ROPE
from tests.support.json_files import edit_json, write_json

IMAGE_TOKEN_ID = 266  # the first that is added to the small tokenizer
UNUSED_ID = 269
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COLOURS = {"image_mean": [0.375, 0.5, 0.625], "image_std": [0.25, 0.5, 0.375]}
# An intermediate size that is not whole blocks, and heads that are not whole vectors.
SIGLIP = {
    "hidden_size": 96,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "layer_norm_eps": EPSILON,
    "patch_size": 2,
}


def add_sight(sight, prepare, folder):
    """Adds the image's tokens, a template that writes them, and the image processor's settings."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(sight.tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace("IMAGE", sight.in_template)
    edit_json(folder / "tokenizer_config.json", chat_template=template, **sight.roles)
    write_json(folder / "preprocessor_config.json", sight.image_processor)
    prepare(folder)


def case(model_type, sight, text, tower, *, prepare=lambda folder: None, flags=(), top=None, **options):
    settings = {"text_config": text | TOKEN_IDS | {"pad_token_id": text.get("pad_token_id")}}
    settings |= {"vision_config": tower, "image_token_id": IMAGE_TOKEN_ID, **(top or {})}
    defaults = {
        "auto_class": "AutoModelForImageTextToText",
        "conversions": {"": Conversion(flags=flags), "mmproj": Conversion(flags=("--mmproj",))},
        "backends": ("numpy",),
    }
    prepare = partial(add_sight, sight, prepare)
    return Case(model_type, settings, sight=sight, prepare=prepare, **defaults | options)


def smolvlm(model_type, name):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    sight = Sight(
        tokens=("<image>", "<fake_token_around_image>", "<global-img>", *tiles, "<end_of_utterance>"),
        in_template="<image>",
        processor=f"{name}Processor",
        processor_options={"image_seq_len": 4},
        image_processor=COLOURS
        | {
            "image_processor_type": f"{name}ImageProcessor",
            "size": {"longest_edge": 36},
            "max_image_size": {"longest_edge": 12},
        },
    )
    text = SMALL | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | rope("default")
    return case(model_type, sight, text, SIGLIP | {"image_size": 12}, top={"scale_factor": 3})


QWEN_SIGHT = Sight(
    tokens=("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
    in_template="<|vision_start|><|image_pad|><|vision_end|>",
    processor="Qwen3VLProcessor",
    image_processor=COLOURS
    | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 2,
        "size": {"shortest_edge": 64 * 16, "longest_edge": 90 * 16},
    },
    max_tokens=90,
)
QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_heads": 4,
    "out_hidden_size": 96,
    "patch_size": 2,
    "num_position_embeddings": 25,
}
# The sections of rows and columns differ, and time has pairs past both.
QWEN3_VL = SMALL | {"num_hidden_layers": 3} | rope("default", mrope_section=[9, 4, 3])
QWEN3_VL_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def qwen(model_type, text, deepstack=None, **options):
    tower = QWEN_TOWER | ({"deepstack_visual_indexes": deepstack} if deepstack else {})
    return case(model_type, QWEN_SIGHT, text, tower, top={"video_token_id": UNUSED_ID}, **options)


def as_published_experts(folder):
    """Stores each expert's matrices as [inputs, outputs], whichever way transformers saved them."""
    weights = load_file(folder / "model.safetensors")
    for name, values in weights.items():
        if values.shape[1:] in ((64, 96), (96, 32)) and ".experts." in name:
            weights[name] = values.swapaxes(1, 2).copy()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def as_published_siglip(folder):
    """Names the tower's tensors as transformers did before version 5. The converter knows only those."""
    weights = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): weights[name] for name in weights}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


GEMMA3_SIGHT = Sight(
    tokens=("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    in_template="<start_of_image>",
    roles={
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    processor="Gemma3Processor",
    processor_options={"image_seq_length": 25},
    image_processor=COLOURS
    | {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 20, "width": 20},
        "image_seq_length": 25,
    },
)
GEMMA4_ROLES = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
GEMMA4_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 210,
}
TWO_SIDED = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}


def gemma4_tweak(name, values):
    """Gives each linear bounds of its own, which are narrow enough to matter."""
    if name.endswith(("_min", "_max")):
        return np.abs(values) * (1.5 if name.endswith("_max") else -1.5)
    return gemma4.tweak(name, values)


def gemma4_case(model_type, name, text, tower, top=None, **options):
    sight = Sight(
        tokens=tuple(GEMMA4_ROLES.values()),
        in_template="<|image|>",
        roles=GEMMA4_ROLES,
        processor=f"{name}Processor",
        image_processor={
            "image_processor_type": f"{name}ImageProcessor",
            "image_mean": [0.0] * 3,
            "image_std": [1.0] * 3,
            "patch_size": 2,
            "max_soft_tokens": 70,
        },
        max_tokens=70,
    )
    top = {"video_token_id": UNUSED_ID, "audio_token_id": UNUSED_ID, **(top or {})}
    return case(model_type, sight, gemma4.GEMMA4 | text, tower, top=top, tweak=gemma4_tweak, **options)


CASES = {
    "idefics3": smolvlm("idefics3", "Idefics3"),
    "smolvlm": smolvlm("smolvlm", "SmolVLM"),
    "qwen3_vl": qwen("qwen3_vl", QWEN3_VL, [0, 1], defaults={}),
    "qwen3_vl_moe": qwen(
        "qwen3_vl_moe", QWEN3_VL | QWEN3_VL_EXPERTS, [1], prepare=as_published_experts, defaults={}
    ),
    "qwen3_5-vision": qwen(
        "qwen3_5",
        qwen3_5.DENSE,
        flags=("--no-mtp",),
        zero_centered_norms=True,
        tweak=qwen3_5.slow_decay,
        export="differs",
    ),
    "gemma3-vision": case(
        "gemma3",
        GEMMA3_SIGHT,
        GEMMA | {"num_hidden_layers": 6, "rope_parameters": LAYERED_ROPE},
        SIGLIP | {"image_size": 20, "vision_use_head": False},
        top={"mm_tokens_per_image": 25},
        conversions={
            "": Conversion(),
            "mmproj": Conversion(flags=("--mmproj",), prepare=as_published_siglip),
        },
        zero_centered_norms=True,
    ),
    "gemma4-vision": gemma4_case(
        "gemma4", "Gemma4", gemma4.SHARING | {"pad_token_id": 0}, GEMMA4_TOWER | {"use_clipped_linears": True}
    ),
    "gemma4-two-sided": gemma4_case(
        "gemma4", "Gemma4", TWO_SIDED | {"pad_token_id": 0}, GEMMA4_TOWER | {"standardize": True}
    ),
    "gemma4-unified-vision": gemma4_case(
        "gemma4_unified",
        "Gemma4Unified",
        TWO_SIDED | {"pad_token_id": 0},
        {"patch_size": 2, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 70},
        top={"audio_config": {"audio_embed_dim": 8}},
    ),
}
