"""What the server says when it is ready."""

import json
import shlex

from octavo import __version__
from octavo.model.plan.batch import PAGE_SIZE
from octavo.model.plan.passes.quantize import weight_types
from octavo.server.runtime.sizing import in_units
from octavo.server.runtime.startup import Runtime


def banner(runtime: Runtime, names: list[str], url: str, *, keyed: bool) -> str:
    plan, backend = runtime.model.plan, runtime.engine.backend
    kv_tokens = backend.capacity.pages * PAGE_SIZE
    kv_size = in_units(kv_tokens * plan.kv_bytes_per_token)
    facts = {
        "Model": ", ".join(names),
        "Weights": f"{' + '.join(weight_types(plan))}, {in_units(sum(t.nbytes for t in plan.tensors()))}",
        "Back end": backend.description,
        "Context": f"{backend.capacity.context:,} tokens",
        "KV cache": f"{kv_tokens:,} tokens in {runtime.model.kv_type}, up to {kv_size}",
    }
    body: dict[str, object]
    if runtime.model.label_count == 1:
        route, body = (
            "v1/rerank",
            {"query": "What is a quarto?", "documents": ["A size of book.", "A fruit."]},
        )
    elif not plan.generates:
        route, body = "classify" if runtime.model.label_count else "v1/embeddings", {"input": "Hello"}
    elif runtime.request_builder.chat_format:
        route = "v1/chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    else:
        route, body = "v1/completions", {"prompt": "Once upon a time"}
    key = ' -H "Authorization: Bearer $OCTAVO_API_KEY"' if keyed else ""
    lines = [
        f"Octavo {__version__} is ready at {url}",
        *(f"  {label:<9} {fact}" for label, fact in facts.items()),
        *([f"  {'Warning':<9} {backend.warning}"] if backend.warning else []),
        *(f"  {'Note':<9} {note}" for note in runtime.model.checkpoint.notes),
        f"Open {url} in a browser, or try:",
        f"  curl {shlex.quote(f'{url}/{route}')}{key} -d {shlex.quote(json.dumps(body))}",
    ]
    return "\n".join(lines)
