"""What the server says when it is ready."""

import json
import shlex

from octavo import __version__
from octavo.model.batch import PAGE_SIZE
from octavo.model.quantization import weight_types
from octavo.server.engine.runtime import Runtime
from octavo.server.engine.sizing import in_units


def banner(runtime: Runtime, names: list[str], url: str) -> str:
    plan, backend = runtime.model.plan, runtime.engine.backend
    kv_tokens = backend.capacity.pages * PAGE_SIZE
    facts = {
        "Model": ", ".join(names),
        "Weights": f"{' + '.join(weight_types(plan))}, {in_units(sum(t.nbytes for t in plan.tensors()))}",
        "Back end": backend.description,
        "Context": f"{backend.capacity.context:,} tokens",
        "KV cache": f"{kv_tokens:,} tokens, up to {in_units(kv_tokens * plan.kv_bytes_per_token)}",
    }
    body: dict[str, object]
    if runtime.intake.chat_format:
        route = "chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    else:
        route, body = "completions", {"prompt": "Once upon a time"}
    lines = [
        f"Octavo {__version__} is ready at {url}",
        *(f"  {label:<9} {fact}" for label, fact in facts.items()),
        "Try it:",
        f"  curl {shlex.quote(f'{url}/v1/{route}')} -d {shlex.quote(json.dumps(body))}",
    ]
    return "\n".join(lines)
