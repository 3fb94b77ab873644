"""The fields of vLLM, llama.cpp, Ollama, SGLang, OpenRouter and others that have one clear meaning here.

A row applies on a route only if the route's body lacks the alias and has what it stands for. A row may lead
to another alias, so two rows that point at each other give each route the other's spelling.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Fields: TypeAlias = dict[str, Any]  # values by their dotted paths in a body

THINKING_SWITCH = "chat_template_kwargs.enable_thinking"
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


# The path of the field that takes the value as it is, or a function that gives the fields to set. The
# function may raise a ValueError that completes a sentence about the alias.
Meaning: TypeAlias = str | Callable[[Any], Fields]


class Alias(NamedTuple):
    meaning: Meaning
    # Clients send these unasked, so they give way to another spelling and never disagree with it.
    neutral_values: tuple[Any, ...] = ()
    otherwise: Meaning | None = None  # for a route that has no place for the first meaning


def _do_sample(value: Any) -> Fields:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return {} if value else {"temperature": 0}


def _end_tokens(value: Any) -> Fields:
    return {"stop_token_ids": value if isinstance(value, list) else [value]}


def _json_schema(value: Any) -> Fields:
    """Takes a schema, or OpenAI's wrapper of one, which as a schema would constrain nothing."""
    is_wrapper = isinstance(value, dict) and value.keys() <= {"name", "description", "strict", "schema"}
    return {"structured_outputs.json": value.get("schema", value) if is_wrapper else value}


def _ollama_format(value: Any) -> Fields:
    if isinstance(value, dict):
        return _json_schema(value)
    if value not in ("json", ""):
        raise ValueError('must be "json" or a JSON schema')
    return {"response_format": {"type": "json_object"}} if value else {}


def _lark_grammar(value: Any) -> Fields:
    if isinstance(value, str) and _GBNF_ROOT.search(value):
        raise ValueError("must be in Lark, and not in GBNF")
    return {"structured_outputs.grammar": value} if value != "" else {}


def _switch(value: Any) -> Fields:
    """Turns reasoning on or off. The effort "none" also stops a model whose template has no switch."""
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return {THINKING_SWITCH: True} if value else {THINKING_SWITCH: False, "reasoning_effort": "none"}


def _switch_or_effort(value: Any) -> Fields:
    return {"reasoning_effort": value} if isinstance(value, str) else _switch(value)


def _thinking_type(value: Any) -> Fields:
    if value not in ("enabled", "adaptive", "disabled"):
        raise ValueError('must be "enabled", "adaptive" or "disabled"')
    return _switch(value != "disabled")


def _anthropic_effort(value: Any) -> Fields:
    return {"thinking.type": "disabled"} if value == "none" else {"output_config.effort": value}


def _anthropic_budget(value: Any) -> Fields:
    return {"thinking.type": "enabled", "thinking.budget_tokens": value} if value != -1 else {}


def _functions(value: Any) -> Fields:
    """The reply to `functions` has room for only one call."""
    return {"tools": value, "parallel_tool_calls": False} if value != [] else {}


def _function_call(value: Any) -> Fields:
    return {"tool_choice": {"type": "function", **value} if isinstance(value, dict) else value}


def _truncation_direction(value: Any) -> Fields:
    return {"truncation_side": value.lower() if isinstance(value, str) else value}


# Each row has the aliases, with a dot for a field within an object, and what they mean.
_TABLE: list[tuple[str, Alias]] = [
    # Sampling
    ("repeat_penalty rep_pen", Alias("repetition_penalty", (1,))),
    ("typical typ_p", Alias("typical_p", (1,))),
    ("random_seed sampling_seed", Alias("seed")),
    ("do_sample", Alias(_do_sample)),
    ("n_cmpl num_return_sequences", Alias("n", (1,))),
    # Where a reply ends
    ("n_predict num_predict max_new_tokens", Alias("max_tokens", (-1,))),
    ("max_completion_tokens max_output_tokens", Alias("max_tokens")),
    ("min_new_tokens", Alias("min_tokens", (0,))),
    ("stop_sequences stop_strings", Alias("stop", ([],))),
    ("eos_token_id", Alias(_end_tokens)),
    # Structured output
    ("guided_json json_schema guided_decoding.json", Alias(_json_schema)),
    ("guided_decoding.json_object", Alias("structured_outputs.json_object")),
    ("guided_regex regex guided_decoding.regex", Alias("structured_outputs.regex")),
    ("guided_choice guided_decoding.choice", Alias("structured_outputs.choice")),
    ("guided_grammar guided_decoding.grammar", Alias(_lark_grammar, ("",))),
    ("format", Alias(_ollama_format)),
    ("response_format", Alias("text.format", ({"type": "text"},), otherwise="output_config.format")),
    ("text.format", Alias("response_format", ({"type": "text"},))),
    # Reasoning
    ("enable_thinking reasoning.enabled", Alias(_switch)),
    ("think thinking reasoning", Alias(_switch_or_effort)),
    ("thinking.type", Alias(_thinking_type)),
    ("reasoning_effort", Alias("reasoning.effort", otherwise=_anthropic_effort)),
    ("reasoning.effort", Alias("reasoning_effort")),
    (
        "reasoning_budget reasoning_budget_tokens thinking_budget thinking_budget_tokens"
        " thinking.budget_tokens reasoning.max_tokens",
        Alias("thinking_token_budget", (-1,)),
    ),
    ("thinking_token_budget", Alias(_anthropic_budget)),
    # The conversation and its tools
    ("system system_prompt", Alias("instructions", ("",))),
    ("instructions", Alias("system", ("",))),
    ("functions", Alias(_functions, ([],))),
    ("function_call", Alias(_function_call, ("none", "auto"))),
]
_POOLING_TABLE: list[tuple[str, Alias]] = [
    ("truncation", Alias("truncate")),
    ("truncation_direction", Alias(_truncation_direction)),
    ("output_dimension", Alias("dimensions")),
]
GENERATION_ALIASES = {name: alias for names, alias in _TABLE for name in names.split()}
POOLING_ALIASES = dict(_POOLING_TABLE)
ALIASES = GENERATION_ALIASES | POOLING_ALIASES

WRAPPERS = ("options", "sampling_params", "extra_body")  # objects whose fields belong at the top level
CONTINUATION_FLAGS = ("prefix", "partial")  # on the last message: Mistral's and DeepSeek's, and Moonshot's

NO_LIMIT = object()
# Each row has a field, another server's value for it, and what that means here. None leaves the field out.
VALUE_ALIASES: list[tuple[str, Any, Any]] = [
    ("max_tokens", -1, NO_LIMIT),
    ("max_tokens", -2, NO_LIMIT),  # Ollama's "until the context is full"
    ("max_completion_tokens", -1, NO_LIMIT),
    ("max_output_tokens", -1, NO_LIMIT),
    ("seed", -1, None),
    ("tool_choice", "any", "required"),
]

# A body may have fields of its own that say the same as the one that an alias sets.
SAME_SETTING = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens"),
    "structured_outputs.json": (
        "response_format.json_schema.schema",
        "response_format.schema",
        "text.format.schema",
    ),
}
