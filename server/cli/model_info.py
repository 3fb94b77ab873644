"""Describes a model for `octavo show`."""

from typing import Any

from octavo.model.loader import Model
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.runtime.sizing import format_bytes


def model_info(model: Model) -> dict[str, Any]:
    """Collects what `octavo show --json` prints."""
    plan = model.plan
    checkpoint = model.checkpoint
    attention = plan.attentions()[0]
    defaults = checkpoint.sampling_defaults
    uses = {
        "chat": plan.generates and "default" in model.tokenizer.chat_templates,
        "completion": plan.generates,
        "embeddings": True,
        "classification": model.label_count > 0,
        "reranking": model.label_count == 1,
    }
    return {
        "name": model.name,
        "path": str(checkpoint.source),
        "family": checkpoint.config.text("model_type"),
        "uses": [use for use, is_offered in uses.items() if is_offered],
        "parameters": sum(tensor.rows * tensor.columns for tensor in plan.tensors()),
        "weight_types": weight_types(plan),
        "weight_bytes": sum(tensor.nbytes for tensor in plan.tensors()),
        "layers": len(plan.attentions()),
        "width": plan.hidden.width,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "context": plan.context_length,
        "vocabulary": plan.vocab_size,
        "kv_bytes_per_token": plan.kv_bytes_per_token,
        "sampling_defaults": {
            name: defaults.values[name] for name in SamplingParams.model_fields if name in defaults
        },
        "notes": checkpoint.notes,
    }


def format_model_info(info: dict[str, Any]) -> str:
    """Lays out `model_info` as a table for people. A row that has no value is left out."""
    rows = [
        ("Name", info["name"]),
        ("Path", info["path"]),
        ("Family", info["family"]),
        ("For", ", ".join(info["uses"])),
        ("Parameters", f"{info['parameters']:,}"),
        ("Weights", f"{' + '.join(info['weight_types'])}, {format_bytes(info['weight_bytes'])} as stored"),
        ("Shape", "{layers} layers of width {width:,}; {heads} heads, {kv_heads} for KV".format(**info)),
        ("Context", f"{info['context']:,} tokens"),
        ("Vocabulary", f"{info['vocabulary']:,} tokens"),
        ("KV cache", f"{format_bytes(1000 * info['kv_bytes_per_token'])} for 1,000 tokens in f16"),
        ("Sampling", ", ".join(f"{name} {value}" for name, value in info["sampling_defaults"].items())),
        *(("Note", note) for note in info["notes"]),
    ]
    return "\n".join(f"{label:<11} {value}" for label, value in rows if value)
