"""The start-up banner, which the server prints when it is ready."""

import json
import shlex

from octavo import __version__
from octavo.model.plan.batch import EMPTY_PAGE_BYTES, PAGE_SIZE, pages_for
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.runtime.sizing import format_bytes
from octavo.server.runtime.startup import Runtime


def banner(runtime: Runtime, names: list[str], url: str, *, needs_api_key: bool) -> str:
    """Describes the running model, and gives a curl command to try."""
    plan = runtime.model.plan
    backend = runtime.engine.backend
    weights_size = format_bytes(sum(tensor.nbytes for tensor in plan.resident_tensors()))
    if mapped_bytes := sum(tensor.nbytes for tensor in plan.mapped_tensors()):
        weights_size += f", and {format_bytes(mapped_bytes)} that stay mapped"
    rows = [
        ("Model", ", ".join(names)),
        ("Weights", f"{' + '.join(weight_types(plan))}, {weights_size}"),
        ("Back end", backend.description),
        ("Context", f"{backend.capacity.context:,} tokens"),
        ("KV cache", _describe_caches(runtime)),
    ]
    if draft := runtime.engine.draft_model:
        draft_size = format_bytes(sum(tensor.nbytes for tensor in draft.model.plan.resident_tensors()))
        rows.append(("Drafts", f"by {draft.model.name}, {draft_size}"))
    if plan.generates and (chat_format := runtime.request_builder.chat_format):
        rows.append(("Replies", chat_format.description))
    if backend.warning:
        rows.append(("Warning", backend.warning))
    rows += [("Note", note) for note in runtime.model.checkpoint.notes]
    route, body = _example_request(runtime)
    auth_header = ' -H "Authorization: Bearer $OCTAVO_API_KEY"' if needs_api_key else ""
    lines = [
        f"Octavo {__version__} is ready at {url}",
        *(f"  {label:<9} {value}" for label, value in rows),
        f"Open {url} in a browser, or try:",
        f"  curl {shlex.quote(f'{url}/{route}')}{auth_header} -d {shlex.quote(json.dumps(body))}",
    ]
    return "\n".join(lines)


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


def _example_request(runtime: Runtime) -> tuple[str, dict[str, object]]:
    """Returns a route and a body that suit this kind of model."""
    model = runtime.model
    if model.label_count == 1:
        return "v1/rerank", {"query": "What is a quarto?", "documents": ["A size of book.", "A fruit."]}
    if not model.plan.generates:
        route = "classify" if model.label_count else "v1/embeddings"
        return route, {"input": "Hello"}
    if runtime.request_builder.chat_format:
        return "v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    return "v1/completions", {"prompt": "Once upon a time"}
