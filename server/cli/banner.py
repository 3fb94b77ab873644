"""The start-up banner, which the server prints when it is ready."""

import json
import shlex
from typing import TypeAlias

from octavo import __version__
from octavo.model.plan.batch import EMPTY_PAGE_BYTES, PAGE_SIZE, pages_for
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.runtime.registry import Registry
from octavo.server.runtime.registry.served import ServedModel, Task
from octavo.server.runtime.sizing import format_bytes
from octavo.server.runtime.startup import Runtime

Row: TypeAlias = tuple[str, str]  # a label, and its text


def banner(registry: Registry, url: str, *, needs_api_key: bool) -> str:
    """Describes the models, and gives a curl command to try."""
    gap = [("", "")] if registry.has_several else []
    rows = [row for model in registry.listed for row in _model_rows(model) + gap] + _registry_rows(registry)
    auth_header = ' -H "Authorization: Bearer $OCTAVO_API_KEY"' if needs_api_key else ""
    if registry.listed:
        first = registry.listed[0]
        route, body = _example_request(first.tasks[0])
        body = {"model": first.name, **body} if registry.has_several else body
        example = f"{shlex.quote(f'{url}/{route}')}{auth_header} -d {shlex.quote(json.dumps(body))}"
    else:
        example = f"{shlex.quote(f'{url}/v1/models')}{auth_header}"
    lines = [
        f"Octavo {__version__} is ready at {url}",
        *(f"  {label:<9} {value}" if label else "" for label, value in rows),
        f"Open {url} in a browser, or try:",
        f"  curl {example}",
    ]
    return "\n".join(lines)


def _model_rows(model: ServedModel) -> list[Row]:
    runtime = model.runtime
    if runtime is None:
        note = "It does not fit beside those above. Its first request loads it in place of another."
        return [("Model", ", ".join(model.names)), ("Note", note)]
    plan = runtime.model.plan
    backend = runtime.engine.backend
    weights_size = format_bytes(sum(tensor.nbytes for tensor in plan.resident_tensors()))
    if mapped_bytes := sum(tensor.nbytes for tensor in plan.mapped_tensors()):
        weights_size += f", and {format_bytes(mapped_bytes)} that stay mapped"
    rows = [
        ("Model", ", ".join(model.names)),
        ("Weights", f"{' + '.join(weight_types(plan))}, {weights_size}"),
        ("Back end", backend.description),
        ("Context", f"{backend.capacity.context:,} tokens"),
        ("KV cache", _describe_caches(runtime)),
    ]
    if vision := runtime.model.vision:
        tower_size = format_bytes(sum(tensor.nbytes for tensor in vision.plan.resident_tensors()))
        rows.append(("Images", f"up to {vision.max_tokens:,} tokens each, by a tower of {tower_size}"))
    if draft := runtime.engine.draft_model:
        draft_size = format_bytes(sum(tensor.nbytes for tensor in draft.model.plan.resident_tensors()))
        rows.append(("Drafts", f"by {draft.model.name}, {draft_size}"))
    if plan.generates and (chat_format := runtime.request_builder.chat_format):
        rows.append(("Replies", chat_format.description))
    if backend.warning:
        rows.append(("Warning", backend.warning))
    rows += [("Note", note) for note in runtime.model.checkpoint.notes]
    return rows


def _registry_rows(registry: Registry) -> list[Row]:
    rows = []
    if registry.on_demand:
        rows.append(("On demand", f"the models in {' and '.join(registry.on_demand.places)}"))
    if registry.has_several:
        held = format_bytes(sum(model.memory for model in registry.listed))
        taken = f", of which those above may take {held}" if registry.listed else ""
        rows.append(("Memory", f"{format_bytes(registry.loader.budget)} for all models{taken}"))
    if registry.idle_seconds is not None:
        rows.append(("Idle", f"a model is unloaded after {registry.idle_seconds:,} s with no request"))
    return rows


def _describe_caches(runtime: Runtime) -> str:
    capacity = runtime.engine.backend.capacity
    caches = runtime.engine.scheduler.caches
    size = format_bytes(caches.budget.size)
    if len(caches.pools) == 1:
        return f"{capacity.pages * PAGE_SIZE:,} tokens in {runtime.model.kv_type}, up to {size}"
    shares = []
    for kind, pool in caches.pools.items():
        if kind == "recurrent":
            shares.append(f"{format_bytes(pool.slot_bytes)} for each recurrent state")
        elif kind == "window":
            window_bytes = pages_for(capacity.window or 0) * pool.slot_bytes
            shares.append(f"{format_bytes(window_bytes)} for each window of {capacity.window:,}")
        elif pool.slot_bytes != EMPTY_PAGE_BYTES:
            shares.append(f"{format_bytes(1000 * pool.slot_bytes // PAGE_SIZE)} for 1,000 tokens")
    return f"up to {size} in {runtime.model.kv_type}: {', '.join(shares)}"


def _example_request(task: Task) -> tuple[str, dict[str, object]]:
    """Returns a route and a body that suit this kind of model."""
    examples: dict[Task, tuple[str, dict[str, object]]] = {
        "chat": (
            "v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64},
        ),
        "completion": ("v1/completions", {"prompt": "Once upon a time"}),
        "embed": ("v1/embeddings", {"input": "Hello"}),
        "rerank": ("v1/rerank", {"query": "What is a quarto?", "documents": ["A size of book.", "A fruit."]}),
        "classify": ("classify", {"input": "Hello"}),
    }
    return examples[task]
