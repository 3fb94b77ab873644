"""Describes a model for `octavo show`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from octavo.model.loader import Model
from octavo.model.plan import Plan
from octavo.model.plan.caches import KvCache, StateCache
from octavo.model.plan.ops import Attention, CausalConv, Experts, GatedDeltaRule, MambaScan, SharedAttention
from octavo.model.plan.passes.quantize import weight_types
from octavo.model.weights.tensor import Tensor
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.runtime.sizing import format_bytes
from octavo.server.runtime.startup import chat_format
from octavo.server.settings import EngineSettings

_RECURRENT_KINDS = {GatedDeltaRule: "Gated DeltaNet", MambaScan: "Mamba-2", CausalConv: "short convolution"}


class _Mixer(NamedTuple):
    """The part of a layer that passes information between tokens. The sizes are attention's."""

    kind: str
    heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    window: int | None = None  # the most keys that a query sees
    shares_kv: bool = False


def model_info(model: Model) -> dict[str, Any]:
    """Collects what `octavo show --json` prints."""
    plan = model.plan
    checkpoint = model.checkpoint
    attentions = plan.attentions()
    heads = [head for head in (plan.embedding_head, plan.label_head) if head]
    tensors = {*plan.tensors(), *(weight for head in heads for op in head.ops for weight in op.weights)}
    mixtures = [op for op in plan.ops if isinstance(op, Experts)]
    layers = checkpoint.config.size("num_hidden_layers")
    mixers = Counter(_mixers(plan))
    mixers += Counter({_Mixer("feed-forward alone"): layers - mixers.total()})
    defaults = checkpoint.sampling_defaults
    chat = chat_format(model, EngineSettings()) if plan.generates else None
    uses = {
        "chat": plan.generates and "default" in model.tokenizer.chat_templates,
        "completion": plan.generates,
        "images": model.vision is not None,
        "embeddings": True,
        "classification": model.label_count > 0,
        "reranking": model.label_count == 1,
    }
    return {
        "name": model.name,
        "path": str(checkpoint.source),
        "family": checkpoint.config.text("model_type"),
        "uses": [use for use, is_offered in uses.items() if is_offered],
        "parameters": _count_parameters(tensors),
        "active_parameters": _count_parameters(tensors) - sum(map(_idle_parameters, mixtures)),
        "weight_types": weight_types(plan),
        "weight_bytes": sum(tensor.nbytes for tensor in tensors),
        "mapped_bytes": sum(tensor.nbytes for tensor in plan.mapped_tensors()),
        "layers": layers,
        "layer_kinds": [{"count": count, **mixer._asdict()} for mixer, count in mixers.items()],
        "expert_layers": len(mixtures),
        "experts": max((len(op.ups) for op in mixtures), default=0),
        "experts_per_token": max((op.router.used for op in mixtures), default=0),
        "width": plan.hidden.width,
        "heads": attentions[0].heads if attentions else 0,
        "kv_heads": attentions[0].kv_heads if attentions else 0,
        "context": plan.context_length,
        "vocabulary": plan.vocab_size,
        "kv_bytes_per_token": plan.kv_bytes_per_token,
        **_cache_sizes(plan),
        "sampling_defaults": {
            name: defaults.values[name] for name in SamplingParams.model_fields if name in defaults
        },
        "reply_format": chat.description if chat else None,
        "notes": checkpoint.notes,
    }


def _count_parameters(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.rows * tensor.columns for tensor in tensors)


def _idle_parameters(op: Experts) -> int:
    """Counts the weights of the experts that a token does not go to."""
    idle = slice(op.router.used, None)
    return _count_parameters((*op.gates[idle], *op.ups[idle], *op.downs[idle]))


def _mixers(plan: Plan) -> list[_Mixer]:
    attentions = {op.out.name: op for op in plan.attentions()}
    # A convolution that feeds a recurrence is a part of that layer.
    fed = {buffer for op in plan.ops if type(op) in _RECURRENT_KINDS for buffer in op.inputs}
    mixers = []
    for op in plan.ops:
        if isinstance(op, Attention):
            mixers.append(_attention_mixer(op))
        elif isinstance(op, SharedAttention):
            mixers.append(_attention_mixer(attentions[op.source])._replace(shares_kv=True))
        elif type(op) in _RECURRENT_KINDS and op.out not in fed:
            mixers.append(_Mixer(_RECURRENT_KINDS[type(op)]))
    return mixers


def _attention_mixer(op: Attention) -> _Mixer:
    window = op.window if op.causal or op.window is None else 2 * op.window - 1
    return _Mixer("attention", op.heads, op.kv_heads, op.head_size, window)


def _cache_sizes(plan: Plan) -> dict[str, int]:
    """Splits a sequence's cache into the part that grows with its length, and the two that do not."""
    kv_caches = [cache for cache in plan.caches if isinstance(cache, KvCache)]
    # An encoder's input runs whole, so its windows free nothing.
    windowed = [cache for cache in kv_caches if cache.window and plan.causal]
    windowed_bytes = sum(cache.bytes_per_token for cache in windowed)
    return {
        "full_kv_bytes_per_token": plan.kv_bytes_per_token - windowed_bytes,
        "window_bytes": windowed_bytes * max((cache.window or 0 for cache in windowed), default=0),
        "state_bytes": sum(cache.slot_bytes for cache in plan.caches if isinstance(cache, StateCache)),
    }


def format_model_info(info: dict[str, Any]) -> str:
    """Lays out `model_info` as a table for people. A row that has no value is left out."""
    experts = "{experts_per_token} of {experts} for a token, in {expert_layers} of the layers"
    rows = [
        ("Name", info["name"]),
        ("Path", info["path"]),
        ("Family", info["family"]),
        ("For", ", ".join(info["uses"])),
        ("Parameters", _describe_parameters(info)),
        ("Weights", _describe_weights(info)),
        ("Shape", "{layers} layers of width {width:,}".format(**info)),
        *(("" if n else "Layers", _describe_layers(kind)) for n, kind in enumerate(info["layer_kinds"])),
        ("Experts", experts.format(**info) if info["experts"] else ""),
        ("Context", f"{info['context']:,} tokens"),
        ("Vocabulary", f"{info['vocabulary']:,} tokens"),
        ("KV cache", _describe_caches(info)),
        ("Replies", info["reply_format"]),
        ("Sampling", ", ".join(f"{name} {value}" for name, value in info["sampling_defaults"].items())),
        *(("Note", note) for note in info["notes"]),
    ]
    return "\n".join(f"{label:<11} {value}" for label, value in rows if value)


def _describe_parameters(info: dict[str, Any]) -> str:
    active = f", of which a token uses {info['active_parameters']:,}" if info["experts"] else ""
    return f"{info['parameters']:,}{active}"


def _describe_weights(info: dict[str, Any]) -> str:
    mapped = f", of which {format_bytes(info['mapped_bytes'])} stays on disk" if info["mapped_bytes"] else ""
    return f"{' + '.join(info['weight_types'])}, {format_bytes(info['weight_bytes'])} as read{mapped}"


def _describe_layers(kind: dict[str, Any]) -> str:
    text = "{count} × {kind}".format(**kind)
    if kind["window"]:
        text += f" in a window of {kind['window']:,}"
    if kind["heads"]:
        text += ": {heads} heads of {head_size}, ".format(**kind)
        text += "with an earlier layer's KV" if kind["shares_kv"] else f"{kind['kv_heads']} for KV"
    return text


def _describe_caches(info: dict[str, Any]) -> str:
    sizes = {
        "for 1,000 tokens in f16": 1000 * info["full_kv_bytes_per_token"],
        "for a sequence's windows": info["window_bytes"],
        "for a sequence's recurrent state": info["state_bytes"],
    }
    return ", ".join(f"{format_bytes(size)} {use}" for use, size in sizes.items() if size)
