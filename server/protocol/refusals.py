"""Unsupported fields that are refused, because ignoring them would change the answer.

They come from OpenAI, vLLM, llama.cpp and other servers. A table applies only to the fields that a body's
schema lacks, and that `aliases/` has found no place for. An unknown field that is in no table is ignored.
"""

from typing import Any, NamedTuple, TypeAlias

from octavo.server.errors import RequestError
from octavo.server.protocol.aliases.table import GENERATION_ALIASES
from octavo.server.protocol.validation import RequestModel


class Refusal(NamedTuple):
    neutral_values: tuple[Any, ...]  # these ask for nothing, and so are accepted
    hint: str  # what to do instead


Refusals: TypeAlias = dict[str, Refusal]

_LEAVE_OUT = "Leave it out."
_USE_CHAT = "Use /v1/chat/completions."

# Each row has the fields' names, their neutral values and the hint.
_GENERATION_TABLE: list[tuple[str, tuple[Any, ...], str]] = [
    ("structural_tag", (), "Use response_format."),
    ("grammar ebnf", ("",), 'Octavo reads no GBNF. Use structured_outputs: {"grammar": ...}, in Lark.'),
    ("text", (), "On this route it is response_format."),
    ("max_length", (-1,), "Servers differ on whether it counts the prompt. Use max_tokens."),
    ("min_length", (0,), "Servers differ on whether it counts the prompt. Use min_tokens."),
    ("stop_regex", ([],), "Use stop."),
    ("n_probs", (0,), "Use logprobs."),
    ("prompt_logprobs", (), "Use logprobs, with echo on /v1/completions for the prompt's."),
    ("top_logprobs", (0,), "On this route, logprobs is the number of alternatives."),
    ("logprobs", (False,), 'Use include: ["message.output_text.logprobs"].'),
    ("tools chat_template_kwargs", ([], {}), _USE_CHAT),
    ("tool_choice", ("none", "auto"), _USE_CHAT),
    ("echo suffix", (False, ""), "Use /v1/completions."),
    ("system system_prompt instructions", ("",), "Send a system message to /v1/chat/completions."),
    ("reasoning.exclude", (False,), "Leave it out, and pass over reasoning_content."),
    ("guided_decoding guided_decoding.whitespace_pattern guided_decoding.structural_tag", (), _LEAVE_OUT),
    ("chat_template", (), "Start the server with --chat-template."),
    (
        "previous_response_id conversation",
        (),
        "Use previous_response_id on /v1/responses, or send the whole history.",
    ),
    ("truncate_prompt_tokens", (), "Octavo never cuts a prompt that it is to continue. Shorten it."),
    ("bad_words allowed_token_ids", ([],), "Use logit_bias."),
    ("modalities", (["text"],), "Octavo makes text only."),
    ("add_generation_prompt add_special_tokens skip_special_tokens", (True,), _LEAVE_OUT),
    ("continue_final_message include_stop_str_in_output use_beam_search background", (False,), _LEAVE_OUT),
    ("length_penalty num_beams tfs_z", (1,), _LEAVE_OUT),
    ("mirostat dynatemp_range dry_multiplier xtc_probability top_a no_repeat_ngram_size", (0,), _LEAVE_OUT),
    ("top_n_sigma repeat_last_n", (-1, 0), _LEAVE_OUT),
    (
        "audio web_search_options moderation prompt prompt_embeds documents lora context_management",
        ([],),
        _LEAVE_OUT,
    ),
    ("options sampling_params extra_body", (), "It must be an object of settings."),
]
REFUSED_IN_GENERATION: Refusals = {
    # An alias is still in a body only if the route lacks what it stands for, and chat has all of that.
    **{
        name: Refusal(alias.neutral_values, _USE_CHAT)
        for name, alias in GENERATION_ALIASES.items()
        if "." not in name
    },
    **{
        name: Refusal(neutral_values, hint)
        for names, neutral_values, hint in _GENERATION_TABLE
        for name in names.split()
    },
}
REFUSED_IN_POOLING: Refusals = {
    **dict.fromkeys(
        ("add_special_tokens", "normalize", "use_activation", "activation"), Refusal((True,), _LEAVE_OUT)
    ),
    "max_tokens_per_doc": Refusal((0,), "On this route it is truncate_prompt_tokens."),
    "embed_dtype": Refusal(("float32",), _LEAVE_OUT),
}
REFUSED_IN_TOKENIZE: Refusals = {"chat_template": REFUSED_IN_GENERATION["chat_template"]}
REFUSED_IN_MESSAGES: Refusals = {
    "audio": Refusal(([],), "Send text only."),
    "function_call": Refusal((), "Give an assistant's message this or tool_calls, not both."),
    **dict.fromkeys(
        ("prefix", "partial"), Refusal((False,), "To continue the last message, use continue_final_message.")
    ),
}


def refuse_extras(body: RequestModel, refusals: Refusals, param_prefix: str = "") -> None:
    """Raises a RequestError if a field that the schema lacks is in `refusals` and asks for something."""
    for name, value in (body.model_extra or {}).items():
        if name in refusals and value not in refusals[name].neutral_values:
            raise unsupported(param_prefix + name, refusals[name].hint)


def unsupported(param: str, hint: str) -> RequestError:
    return RequestError(f"{param} is not supported.", param, "unsupported_parameter", hint=hint)
