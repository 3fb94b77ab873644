"""The record that holds all that is particular to a model family.

The format readers know containers, and the conventions that most models share. A record says only where its
family departs from those. Whatever the format, the result is a checkpoint whose settings are spelt as in
config.json and whose tensors are as llama.cpp's converter leaves them, so one builder serves both formats.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from octavo.model.plan import Plan
from octavo.model.tokenizer.vocabulary import PieceTable
from octavo.model.weights.checkpoint import Checkpoint, Config
from octavo.model.weights.tensor import Tensor

TensorFix: TypeAlias = Callable[[dict[str, Tensor], Config], dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class HuggingFaceSpec:
    """How transformers saves a family. The fields are in the order in which the reader applies them."""

    # Each `model_type` of a multimodal model that has this one as its `text_config`.
    wrappers: tuple[str, ...] = ()
    # Whether the builder runs the head of a class whose name ends in ForSequenceClassification.
    classifies: bool = False
    # Each `quant_method` that `fix_tensors` decodes. It is given the packed tensors as bytes, of type U8.
    quantizations: tuple[str, ...] = ()
    # Maps config.json's own keys to the usual ones.
    spellings: Mapping[str, str] = field(default_factory=dict)
    # What transformers assumes of a key that is absent, where the builder would assume something else.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Returns the settings that must change for the builder to compute what transformers does.
    fix_config: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    # Regular expressions for the names of saved tensors that the model does not use.
    ignored_tensors: tuple[str, ...] = ()
    # Modules that only contain others, as "model" does, and so are dropped from the start of a name.
    prefixes: tuple[str, ...] = ()
    # Maps a module's name within its layer to GGUF's, before the usual names do. A * is an expert's number.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    # Does to the renamed tensors what llama.cpp's converter does, apart from interleaving RoPE. Experts may
    # be left one by one or in stacks.
    fix_tensors: TensorFix = lambda tensors, config: tensors


@dataclass(frozen=True, kw_only=True)
class GgufSpec:
    """How llama.cpp stores a family. Keys are given without the architecture's name that starts them."""

    architecture: str | None  # None if llama.cpp lacks the family
    # Its other architectures, each with the test of the settings by which the writer chooses it.
    variants: Mapping[str, Callable[[Config], bool]] = field(default_factory=dict)
    # Maps a setting to its key and type, beyond the usual ones or in their place. Each is read and written.
    settings: Mapping[str, tuple[str, type]] = field(default_factory=dict)
    # Whether the rows of Q and K are ordered so that RoPE's pairs are neighbours. No key says so.
    interleaves_rope: bool = False
    # Given the usual settings and the file's keys, returns the settings that llama.cpp reads differently.
    # The setting `gguf_architecture` names the file's architecture.
    read_settings: Callable[[Config, Config], Mapping[str, Any]] = lambda config, keys: {}
    # Returns the keys that the writer must state beyond the usual ones, or in their place.
    write_settings: Callable[[Config, Plan], Mapping[str, Any]] = lambda config, plan: {}
    # Regular expressions for the names of stored tensors that the model does not use.
    ignored_tensors: tuple[str, ...] = ()
    # Brings the tensors of a file in another layout to the one that the builder knows.
    fix_tensors: TensorFix = lambda tensors, config: tensors
    # Brings the builder's tensors to the layout that llama.cpp knows, if that is another.
    write_tensors: TensorFix = lambda tensors, config: tensors
    # Regular expressions for tensors that llama.cpp would fail on. A model that has one is not written.
    unwritable_tensors: tuple[str, ...] = ()
    # Adds what llama.cpp assumes of the family's tokenizer.
    fix_pieces: Callable[[PieceTable], PieceTable] = lambda table: table


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # as people write it
    model_type: str  # as config.json states it
    build: Callable[[Checkpoint], Plan]  # a pure function, which reads only the smallest tensors
    # Finishes a checkpoint of any format, where its tensors, vocabulary and readout depend on one another.
    fix_checkpoint: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
    # The settings that may differ from layer to layer. A file in which any other does is refused.
    per_layer_settings: tuple[str, ...] = ()
    # Whether real weights were measured to keep their accuracy with an int8 KV cache, which "auto" needs.
    int8_attention: bool = False
    huggingface: HuggingFaceSpec = field(default_factory=HuggingFaceSpec)
    gguf: GgufSpec = field(default_factory=lambda: GgufSpec(architecture=None))
