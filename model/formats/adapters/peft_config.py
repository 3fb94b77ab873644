"""Reads adapter_config.json, and refuses the variants of LoRA that a merge would get wrong."""

import math
import re
from pathlib import Path

from octavo.model.errors import ModelError
from octavo.model.formats.files import read_json
from octavo.model.weights.checkpoint import Config

# Each setting that turns on something other than adding B @ A to a module's weight.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias on LoRA's B",
    "layer_replication": "layer replication",
    "target_parameters": "LoRA on bare parameters, such as fused experts",
    "trainable_token_indices": "training of single tokens",
}
# The others, such as PiSSA, OLoRA and LoftQ, also change the base's weights, and do not save that change.
_PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS = ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS")


def read_config(path: Path) -> Config:
    config = Config(path, read_json(path))
    if refused := _unsupported_part(config):
        remedy = "merge it with PEFT's merge_and_unload, and serve the result"
        raise ModelError(path, f"unsupported: {refused}; {remedy}")
    return config


def scale_of(config: Config, module: str, rank: int) -> float:
    """Gives the factor on a module's B @ A. `rank` is that of its saved factors."""
    if (stated := _for_module(config, "rank_pattern", module) or config.size("r", 8)) != rank:
        raise ModelError(config.source, f"damaged: {module} has rank {rank}, but this file says {stated}")
    alpha = _for_module(config, "alpha_pattern", module) or config.number("lora_alpha", 8)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def is_trained_whole(config: Config, module: str) -> bool:
    return module.endswith(tuple(config.items("modules_to_save", str, [])))


def _unsupported_part(config: Config) -> str | None:
    if (kind := config.text("peft_type")) != "LORA":
        return f"the adapter's type is {kind:.40}, and not LORA"
    for setting, variant in _VARIANTS.items():
        if config.values.get(setting):
            return f"the adapter uses {variant} ({setting})"
    initialization = str(config.values.get("init_lora_weights", True))
    if initialization.lower() not in _PLAIN_INITIALIZATIONS:
        return f"its init_lora_weights, {initialization:.40}, needs a changed base model"
    if (task := config.text("task_type", _TASKS[0])) not in _TASKS:
        return f"its task_type is {task:.40}"
    return None


def _for_module(config: Config, setting: str, module: str) -> float | None:
    """Finds a module's value in a table whose keys are regular expressions for the end of its name."""
    table = config.section(setting)
    for pattern in table.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return table.number(pattern)
        except re.error:
            raise ModelError(config.source, f"damaged: {setting} has the bad pattern {pattern:.60}") from None
    return None
