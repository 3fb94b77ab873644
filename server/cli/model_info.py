"""What `octavo show` says of a model."""

from typing import Any

from octavo.model.loader import Model
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.runtime.sizing import in_units


def facts(model: Model) -> dict[str, Any]:
    plan, checkpoint = model.plan, model.checkpoint
    attention, stated = plan.attentions()[0], checkpoint.sampling_defaults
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
            name: stated.values[name] for name in SamplingParams.model_fields if name in stated
        },
        "notes": checkpoint.notes,
    }


def worded(facts: dict[str, Any]) -> str:
    lines = [
        ("Name", facts["name"]),
        ("Path", facts["path"]),
        ("Family", facts["family"]),
        ("For", ", ".join(facts["uses"])),
        ("Parameters", f"{facts['parameters']:,}"),
        ("Weights", f"{' + '.join(facts['weight_types'])}, {in_units(facts['weight_bytes'])} as stored"),
        (
            "RequestModel",
            "{layers} layers of width {width:,}; {heads} heads, {kv_heads} for KV".format(**facts),
        ),
        ("Context", f"{facts['context']:,} tokens"),
        ("Vocabulary", f"{facts['vocabulary']:,} tokens"),
        ("KV cache", f"{in_units(1000 * facts['kv_bytes_per_token'])} for 1,000 tokens in f16"),
        ("Sampling", ", ".join(f"{name} {value}" for name, value in facts["sampling_defaults"].items())),
        *(("Note", note) for note in facts["notes"]),
    ]
    return "\n".join(f"{label:<11} {fact}" for label, fact in lines if fact)
