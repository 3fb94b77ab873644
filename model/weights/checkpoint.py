"""A model's configuration and named tensors, the same whatever the file format.

Settings are spelt as in Hugging Face's config.json, which has a word for everything. Tensors are named as in
GGUF, whose names do not vary by family. Matrices are [outputs, inputs], and RoPE pairs are half-split.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from octavo.model.errors import ModelError
from octavo.model.tokenizer.vocabulary import Vocabulary
from octavo.model.weights.tensor import Tensor

T = TypeVar("T")
YES_AND_NO = ("yes", "no")  # the labels of a decoder that judges a text by which word it would say next


@dataclass(frozen=True)
class Config:
    """Typed access to settings read from a file. One without a default is required; null counts as absent."""

    source: Path
    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def size(self, key: str, default: int | None = None) -> int:
        return self._get(key, default, "a positive integer", lambda v: type(v) is int and 0 < v < 2**31)

    def number(self, key: str, default: float | None = None) -> float:
        return self._get(key, default, "a positive number", lambda v: _is_number(v) and 0 < v < 1e38)

    def optional_size(self, key: str) -> int | None:
        """Reads a size that may be absent. Some files write 0 for none."""
        return self.size(key) if self.values.get(key) else None

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.values.get(key) else None

    def optional_flag(self, key: str) -> bool | None:
        return self.flag(key, False) if key in self else None

    def numbers(self, key: str, count: int) -> list[float]:
        def valid(value: Any) -> bool:
            return type(value) is list and len(value) == count and all(_is_number(v) and v > 0 for v in value)

        return self._get(key, None, f"a list of {count} positive numbers", valid)

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, "true or false", lambda v: type(v) is bool)

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda v: type(v) is str)

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        expected = f"a list of {kind.__name__}"
        return self._get(key, default, expected, lambda v: type(v) is list and set(map(type, v)) <= {kind})

    def section(self, key: str) -> "Config":
        empty: dict[str, Any] = {}
        return Config(self.source, self._get(key, empty, "an object", lambda v: type(v) is dict))

    def under(self, prefix: str) -> "Config":
        """Gives the settings whose keys start with `prefix`, without it."""
        keys = (key for key in self.values if key.startswith(prefix))
        return Config(self.source, {key.removeprefix(prefix): self.values[key] for key in keys})

    def for_layer(self, layer: int) -> "Config":
        """Gives one layer's settings: the model's, with those that `per_layer_config` has for the layer."""
        return self.updated(self.section("per_layer_config").section(str(layer)).values)

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        return Config(self.source, {**self.values, **changes})

    def _get(self, key: str, default: T | None, expected: str, valid: Callable[[Any], bool]) -> T:
        value: T | None = self.values.get(key)
        if value is None:
            if default is None:
                raise ModelError(self.source, f"missing setting {key}")
            return default
        if not valid(value):
            raise ModelError(self.source, f"damaged: {key} must be {expected}, not {value!r:.60}")
        return value


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


@dataclass(frozen=True)
class Readout:
    """How hidden states become an embedding, and a classifier's logits become scores."""

    pooling: str | None = None  # "mean", "cls" or "last"; None leaves it to the kind of model
    normalized: bool = True
    labels: tuple[str, ...] = ()
    score_activation: str | None = (
        None  # "sigmoid", "softmax" or "none"; None leaves it to the number of labels
    )
    # One for each of the Dense modules that follow pooling. If it is empty, none of them has an activation.
    dense_activations: tuple[str, ...] = ()
    max_seq_length: int | None = None  # the tokens to which sentence-transformers cuts an input

    @staticmethod
    def dense_name(number: int) -> str:
        """Names a Dense module's tensors as GGUF does, which counts the transformer and the pooling too."""
        return f"dense_{number + 2}"


@dataclass
class Checkpoint:
    source: Path
    config: Config
    tensors: dict[str, Tensor]
    vocabulary: Vocabulary
    sampling_defaults: Config  # as generation_config.json spells them
    as_trained: bool = False  # nobody chose the weights' types for inference, so Octavo may
    readout: Readout = field(default_factory=Readout)
    notes: list[str] = field(default_factory=list)  # what the user should know of how the file was read
    context_limit: int | None = None  # the longest sequence that will be run, if that is known
    adapters: tuple[Path, ...] = ()  # those that are merged into the tensors
    has_stale_tower: bool = False  # an adapter also changes the vision tower, where it is not merged
    other_parts: tuple[str, ...] = ()  # what its files have beside the text model, such as a vision tower
    # For how many stages an image's rows have columns: the embedding, and any layers of DeepStack.
    # With none, the plan takes no images.
    image_stages: int = 0
    _used: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self.notes = [*self.notes, *(note for note in self.vocabulary.notes if note not in self.notes)]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Gives a tensor for a plan, with its shape checked, since native code checks no bounds."""
        self.require(name)
        tensor = self.tensors[name]
        if tensor.shape != shape:
            found = f"tensor {tensor.name} has shape {list(tensor.shape)}"
            raise ModelError(self.source, f"damaged: {found}, but the configuration implies {list(shape)}")
        self._used.add(name)
        return tensor

    def require(self, name: str) -> None:
        """Refuses a checkpoint that lacks a tensor, which the shared layers might take as optional."""
        if name not in self:
            raise ModelError(self.source, f"missing tensor {name}")

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.tensor(name, *shape) if name in self else None

    def unused(self) -> list[Tensor]:
        """Lists the tensors that no plan has asked for."""
        return [tensor for name, tensor in self.tensors.items() if name not in self._used]
