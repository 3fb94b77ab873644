"""Records what transformers makes of prompts with pictures. It needs torch and transformers.

`random_models` also needs torchvision. Run it from the project's root, after
`python -m tests.golden.make vision`:
python -m tests.golden.vision [random_models | layouts | real_model]...
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.golden.cases import CASES
from tests.golden.make import load
from tests.support import pictures, tiny
from tests.support.json_files import write_lines
from tests.support.real import SMOLVLM

FOLDER = tiny.GOLDEN / "data" / "vision"
# The processors take parts for video and audio too, which are never used here.
OTHER_PARTS = {
    "SmolVLMProcessor": {"video_processor": "SmolVLMVideoProcessor"},
    "Qwen3VLProcessor": {"video_processor": "Qwen3VLVideoProcessor"},
    "Gemma4Processor": {
        "video_processor": "Gemma4VideoProcessor",
        "feature_extractor": "Gemma4AudioFeatureExtractor",
    },
    "Gemma4UnifiedProcessor": {
        "video_processor": "Gemma4UnifiedVideoProcessor",
        "feature_extractor": "Gemma4UnifiedAudioFeatureExtractor",
    },
}


def processor_of(folder, sight):
    """The processor with Pillow's resizing. That of torchvision differs from it in the last bit."""
    return getattr(transformers, sight.processor)(
        image_processor=AutoImageProcessor.from_pretrained(folder, backend="pil"),
        tokenizer=PreTrainedTokenizerFast.from_pretrained(folder),
        **{key: getattr(transformers, name)() for key, name in OTHER_PARTS.get(sight.processor, {}).items()},
        **sight.processor_options,
    )


def outputs_of(folder, sight):
    processor = processor_of(folder, sight)
    model = load(folder, AutoModelForImageTextToText)
    images = pictures.pair()
    is_unified = sight.processor == "Gemma4UnifiedProcessor"
    if is_unified:  # which has only torchvision's resizing, and leaves an image of the right size alone
        resize = transformers.Gemma4ImageProcessorPil().aspect_ratio_preserving_resize
        arrays = (np.asarray(image).transpose(2, 0, 1) for image in images)
        resized = (resize(array, 2, 9 * sight.max_tokens, 3, Image.Resampling.BICUBIC) for array in arrays)
        images = [Image.fromarray(array.transpose(1, 2, 0)) for array in resized]
    text = pictures.text_around(sight.in_template)
    inputs = processor(
        text=[text], images=[images], return_tensors="pt", padding=False, do_resize=not is_unified
    )
    # As `generate` runs a prompt. Called directly, the unified model's full layers are two-sided too.
    if is_unified:
        ids = inputs["input_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, torch.zeros(*ids.shape, 1), None, None, None, inputs["mm_token_type_ids"]
        )
    logprobs = model(**inputs).logits[0].log_softmax(-1).numpy()
    return {"ids": inputs["input_ids"][0].int().numpy(), "logprobs": pictures.sample(logprobs)}


def random_models():
    arrays = {}
    for name, case in CASES.items():
        if case.sight:
            with tempfile.TemporaryDirectory() as temporary:
                outputs = outputs_of(tiny.write_model(Path(temporary), name), case.sight)
            arrays |= {f"{name}.{key}": values for key, values in outputs.items()}
    np.savez_compressed(FOLDER / "seen.npz", **arrays)


def layouts():
    """The sizes to which the published image processors bring images, in tokens or in tiles."""
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    smolvlm = AutoImageProcessor.from_pretrained(SMOLVLM, backend="pil", resample=0)

    def tiles(width, height):
        scaled = smolvlm.resize(np.zeros((3, height, width), np.uint8), smolvlm.size, resample=0)
        stretched = smolvlm.resize_for_vision_encoder(scaled, 512, resample=0)
        return [scaled.shape[:0:-1], stretched.shape[:0:-1]]

    recorded = {
        "smolvlm": [tiles(*size) for size in pictures.SIZES],
        "qwen": [[smart_resize(h, w, 32, 65536, 4096 * 1024)[::-1]] for w, h in pictures.SIZES],
        "gemma4": [[get_aspect_ratio_preserving_size(h, w, 16, 2520, 3)[::-1]] for w, h in pictures.SIZES],
    }
    write_lines(FOLDER / "layouts.json", recorded)


def real_model():
    """SmolVLM's prompt and greedy reply for each picture. The ids are kept as (id, repeats)."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32).eval()
    recorded = {}
    for name, (image, question) in pictures.questions().items():
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        ids = inputs["input_ids"][0].tolist()
        reply = model.generate(**inputs, max_new_tokens=pictures.REPLY_TOKENS, do_sample=False)[0, len(ids) :]
        recorded[name] = {"text": text, "ids": pictures.runs(ids), "reply": reply.tolist()}
        print(name, len(ids), repr(processor.decode(reply)), flush=True)
    write_lines(FOLDER / "real.json", recorded)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (random_models, layouts, real_model)}
    with torch.no_grad():
        for chosen in sys.argv[1:] or parts:
            parts[chosen]()
