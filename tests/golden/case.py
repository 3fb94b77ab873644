"""What a small random model is made from, and the settings that the files in cases/ share."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

VOCAB_SIZE = 301  # odd, and larger than the tokenizer's
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
# A usual epsilon is lost among activations of this size, and so a wrong one would be too.
EPSILON = 0.003
SMALL = SIZES | {"rms_norm_eps": EPSILON}
SLIDING = SMALL | {"sliding_window": 13}
TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
EVERY_BACKEND = ("numpy", "cpu", "webgpu")


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """One run of llama.cpp's converter."""

    flags: tuple[str, ...] = ()
    # Changes the folder for the converter alone.
    prepare: Callable = lambda folder: None
    # Attributes to set on the converter's model, for what no flag chooses.
    attributes: Mapping = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Sight:
    """What a model that sees has beside its weights."""

    tokens: tuple[str, ...]  # added to the small tokenizer. The first is the one that the tower fills.
    in_template: str  # what the chat template writes for an image
    roles: Mapping = field(default_factory=dict)  # for tokenizer_config.json
    processor: str  # the class of transformers
    processor_options: Mapping = field(default_factory=dict)
    image_processor: Mapping  # preprocessor_config.json
    max_tokens: int | None = None  # the image processor's limit, which an mmproj file does not state


@dataclass(frozen=True)
class Case:
    """A model for transformers to make. Give each setting a value that shows in the logits."""

    model_type: str
    settings: Mapping
    _: KW_ONLY
    # The class of transformers that makes and loads it. One that does not generate is an encoder's.
    auto_class: str = "AutoModelForCausalLM"
    # Whether its norms multiply by 1 + w, so that their weights are near 0.
    zero_centered_norms: bool = False
    # Returns a weight in place of the random one.
    tweak: Callable = lambda name, values: values
    # Changes the written folder before transformers or Octavo reads it.
    prepare: Callable = lambda folder: None
    # Given the model and a batch of one text, returns more tensors to record. Each is saved as CASE.NAME.
    extras: Callable = lambda model, tokens: {}
    # By name. The tests know the unnamed one as CASE, and another as CASE+NAME. A case has none if the
    # converter drops what makes it differ, so that llama.cpp could not run it either.
    conversions: Mapping[str, Conversion] = field(default_factory=lambda: {"": Conversion()})
    # If it is set, the defaults are recorded for a configuration that states only these and the usual sizes.
    defaults: Mapping | None = None
    # Leave out the compiled ones if it differs from another case only in constants.
    backends: tuple[str, ...] = ("numpy", "cpu")
    # What `octavo quantize` does: write what the unnamed conversion does, write another file, or refuse.
    export: Literal["as converted", "differs", "refused"] = "as converted"
    # The converter's keys that llama.cpp has no need of, and which Octavo does not write.
    export_omits: tuple[str, ...] = ()
    # If it is set, golden/vision.py records a prompt with pictures, and the conversion "mmproj" is its tower.
    sight: Sight | None = None

    @property
    def generates(self):
        return self.auto_class in (
            "AutoModelForCausalLM",
            "AutoModelForImageTextToText",
            "AutoModelForMultimodalLM",
        )
