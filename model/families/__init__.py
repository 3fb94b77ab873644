"""An architecture is a pure function from a checkpoint to a plan. It knows no back end and no file format."""

from collections.abc import Callable

from octavo.model.errors import ModelError
from octavo.model.families import bert, gemma, gpt2, granite, llama, qwen, smollm3
from octavo.model.plan import Plan
from octavo.model.weights.checkpoint import Checkpoint, Config, supported_family

_FAMILIES: dict[str, Callable[[Checkpoint], Plan]] = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "phi3"), llama.build),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), qwen.build),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), gemma.build),
    "smollm3": smollm3.build,
    "granite": granite.build,
    "gpt2": gpt2.build,
    "bert": bert.build,
}


def family(config: Config) -> Callable[[Checkpoint], Plan]:
    return _FAMILIES[supported_family(config.source, config.text("model_type"))]


def build_plan(checkpoint: Checkpoint) -> Plan:
    plan = family(checkpoint.config)(checkpoint)
    if plan.causal and not checkpoint.config.flag("is_causal", True):
        raise ModelError(checkpoint.config.source, "unsupported: a decoder with bidirectional attention")
    # A weight that is left over means another model than the plan computes, and so text that is subtly wrong.
    if unused := checkpoint.unused():
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        cause = f"unsupported: its architecture and configuration have no use for {unused[0].name}{more}"
        raise ModelError(checkpoint.source, cause)
    return plan
