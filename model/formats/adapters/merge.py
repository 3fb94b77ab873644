"""Merges an adapter into a checkpoint, and chooses the types in which the merged weights are held."""

import re
from dataclasses import replace

import numpy as np

from octavo.model.errors import ModelError
from octavo.model.families import family_of
from octavo.model.families.layers import attention_sizes
from octavo.model.formats.adapters.adapter import Adapter
from octavo.model.weights.checkpoint import YES_AND_NO, Checkpoint, Config
from octavo.model.weights.tensor import Tensor
from octavo.model.weights.types import F16, F32, Q8_0, Bytes, WeightType

_EMBEDDING = "token_embd.weight"
_HEAD = "output.weight"
_CLASSIFIER = "cls.output.weight"
_PROJECTION = re.compile(r"blk\.(?P<layer>[0-9]{1,9})\.attn_[qkv]\.(weight|bias)")
_EXPERT_NUMBER = re.compile(r"\.[0-9]+(?=\.weight$)")


def merged(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Applies an adapter. The matrices that it adds to become float32."""
    changed = {*adapter.base_weights, *adapter.replacements, *adapter.deltas}
    if not changed:
        raise ModelError(adapter.source, "unsupported: it has no weights for the text model")
    if changed & {_EMBEDDING, _HEAD} and _CLASSIFIER in base and base.readout.labels == YES_AND_NO:
        raise ModelError(adapter.source, "unsupported: it changes the LM head from which a reranker scores")
    tensors = dict(base.tensors)
    for layer in {int(match["layer"]) for match in map(_PROJECTION.fullmatch, changed) if match}:
        _split_fused_qkv(tensors, layer, base.config)
    is_tied = bool(changed & {_EMBEDDING, _HEAD}) and _has_tied_head(base)
    # A tied matrix may be saved under both its names. PEFT loads the head's last.
    for name, weight in sorted(adapter.base_weights.items(), key=lambda item: item[0] == _HEAD):
        _put(tensors, _EMBEDDING if is_tied and name == _HEAD else name, weight, adapter)
    # Training changed the embedding and the head apart, even where the base has one matrix for both.
    if is_tied and {*adapter.replacements, *adapter.deltas} & {_EMBEDDING, _HEAD}:
        tensors[_HEAD] = replace(tensors[_EMBEDDING], name=_HEAD)
    for name, weight in adapter.replacements.items():
        _put(tensors, name, weight, adapter)
    for name, delta in adapter.deltas.items():
        tensors[name] = _sum(_target(tensors, name, delta, adapter), delta)

    config = base.config
    if _EMBEDDING in changed:
        config = config.updated({"vocab_size": tensors[_EMBEDDING].rows})
    return replace(
        base,
        config=config,
        tensors=tensors | adapter.dense_modules,
        vocabulary=adapter.vocabulary or base.vocabulary,
        readout=adapter.readout or base.readout,
        adapters=(*base.adapters, adapter.source),
        has_stale_tower=base.has_stale_tower or adapter.changes_vision_tower,
    )


def with_storage_types(checkpoint: Checkpoint, base: Checkpoint, *, exact: bool) -> Checkpoint:
    """Converts the changed matrices of a base whose types were chosen for inference, as a GGUF's are.

    Those of any other base stay in float32, for `--quantization` to convert. With `exact`, all floats do.
    """
    if base.as_trained:
        return checkpoint
    # The experts of one projection must all have one type, whichever of them changed.
    changed = {
        _EXPERT_NUMBER.sub("", name)
        for name, tensor in checkpoint.tensors.items()
        if tensor is not base.tensors.get(name) and len(tensor.shape) == 2
    }
    tensors = dict(checkpoint.tensors)
    widened = set()
    for name, tensor in checkpoint.tensors.items():
        original = _original(name, base)
        if original and _EXPERT_NUMBER.sub("", name) in changed:
            tensors[name] = tensor.converted(_storage_type(original.type, exact))
            if original.type.bits_per_weight < Q8_0.bits_per_weight:
                widened.add(original.type.name)
    notes = list(checkpoint.notes)
    if widened:
        notes.append(f"The {', '.join(sorted(widened))} matrices that the adapter changes are held as Q8_0.")
    return replace(checkpoint, tensors=tensors, notes=notes)


def _storage_type(original: WeightType, exact: bool) -> WeightType:
    """Chooses a type that keeps a small change. Rounding to 4 bits again would take most of it away."""
    if not original.is_float:
        return Q8_0
    return F32 if exact or original == F32 else F16


def _original(name: str, base: Checkpoint) -> Tensor | None:
    """Finds the base's weight that a merged one was made from, perhaps by untying or splitting it."""
    whole = _EMBEDDING if name == _HEAD else re.sub(r"attn_[qkv]\.", "attn_qkv.", name)
    return base.tensors.get(name) or base.tensors.get(whole)


def _split_fused_qkv(tensors: dict[str, Tensor], layer: int, config: Config) -> None:
    """Splits Q, K and V where a GGUF has fused them, since an adapter has them apart."""
    for suffix in ("weight", "bias"):
        if (fused := tensors.pop(f"blk.{layer}.attn_qkv.{suffix}", None)) is not None:
            sizes = attention_sizes(config.for_layer(layer))
            kv_rows = sizes.kv_heads * sizes.head_size
            spans = np.split(np.arange(fused.shape[0]), [-2 * kv_rows, -kv_rows])
            for part, rows in zip("qkv", spans, strict=True):
                tensors[f"blk.{layer}.attn_{part}.{suffix}"] = fused.select(rows)


def _has_tied_head(base: Checkpoint) -> bool:
    return _HEAD not in base and family_of(base.config).build(base).generates


def _put(tensors: dict[str, Tensor], name: str, weight: Tensor, adapter: Adapter) -> None:
    """Replaces a weight. The embedding and the head may have other tokens than before."""
    _target(tensors, name, weight, adapter, any_rows=name in (_EMBEDDING, _HEAD))
    tensors[name] = weight


def _target(
    tensors: dict[str, Tensor], name: str, change: Tensor, adapter: Adapter, *, any_rows: bool = False
) -> Tensor:
    """Finds the weight that a tensor of the adapter is for, and refuses one of another shape."""
    weight = tensors.get(name)
    first_axis = 1 if any_rows else 0
    if weight is None:
        cause = f"it changes {name}, which the model lacks"
    elif weight.shape[first_axis:] != change.shape[first_axis:]:
        cause = f"its {name} has shape {list(change.shape)}, but the model's has {list(weight.shape)}"
    else:
        return weight
    raise ModelError(adapter.source, f"does not fit this base model: {cause}")


def _sum(weight: Tensor, delta: Tensor) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        return F32.encode(weight.type.decode(weight.read(start, stop)) + F32.decode(delta.read(start, stop)))

    return replace(weight, type=F32, read=read)
