"""The fields that the generating routes share, and what becomes of a field that a route does not have."""

from typing import Annotated, Any, Self, TypeAlias

from pydantic import PlainValidator, model_validator

from octavo.server.decoding.sampling.params import Integer, Salt, SamplingParams
from octavo.server.errors import RequestError
from octavo.server.protocol.validation import RequestModel

Refusals: TypeAlias = dict[str, tuple[tuple[Any, ...], str]]

_LEAVE_OUT = "Leave it out."

# Fields of OpenAI, vLLM, llama.cpp and others that would change the answer, so a route that lacks one never
# ignores it: the names, the values that ask for nothing, and what to do instead.
_REFUSALS: list[tuple[str, tuple[Any, ...], str]] = [
    ("guided_json json_schema format guided_decoding structural_tag", (), "Use response_format."),
    ("guided_regex regex", (), 'Use structured_outputs: {"regex": ...}.'),
    ("guided_choice", (), 'Use structured_outputs: {"choice": ...}.'),
    ("guided_grammar grammar ebnf", ("",), 'Use structured_outputs: {"grammar": ...}, in Lark.'),
    ("response_format", ({"type": "text"},), "On this route it is text.format."),
    ("text", (), "On this route it is response_format."),
    ("repeat_penalty", (1,), "Use repetition_penalty."),
    ("typical typ_p", (1,), "Use typical_p."),
    ("n_predict num_predict max_new_tokens max_length", (-1,), "Use max_tokens."),
    ("max_completion_tokens max_output_tokens", (), "On this route it is max_tokens."),
    ("min_new_tokens min_length", (0,), "Use min_tokens."),
    ("stop_sequences stop_regex", ([],), "Use stop."),
    ("eos_token_id", (), "Use stop_token_ids."),
    ("random_seed", (), "Use seed."),
    ("n_probs prompt_logprobs", (), "Use logprobs, with echo on /v1/completions for the prompt's."),
    ("top_logprobs", (0,), "On this route, logprobs is the number of alternatives."),
    ("logprobs", (False,), 'Use include: ["message.output_text.logprobs"].'),
    ("functions", ([],), "Use tools."),
    ("function_call", ("none", "auto"), "Use tool_choice."),
    ("tools chat_template_kwargs", ([], {}), "Use /v1/chat/completions."),
    ("tool_choice", ("none", "auto"), "Use /v1/chat/completions."),
    ("echo suffix", (False, ""), "Use /v1/completions."),
    ("system system_prompt instructions", ("",), "Send a system message to /v1/chat/completions."),
    (
        "enable_thinking think thinking reasoning reasoning_effort reasoning_budget",
        (),
        "Use reasoning_effort, or reasoning.effort on /v1/responses.",
    ),
    ("chat_template", (), "Start the server with --chat-template."),
    ("previous_response_id conversation", (), "Octavo stores nothing. Send the whole history as input."),
    ("truncate_prompt_tokens", (), "Octavo never cuts a prompt. Shorten it."),
    ("bad_words allowed_token_ids", ([],), "Use logit_bias."),
    ("do_sample", (True,), "Use temperature: 0."),
    ("modalities", (["text"],), "Octavo makes text only."),
    ("verbosity", ("medium",), _LEAVE_OUT),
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
    ("options sampling_params extra_body", ({},), "Put each setting at the top level of the body."),
]
_REFUSED = {name: (neutral, hint) for names, neutral, hint in _REFUSALS for name in names.split()}
_REFUSED_IN_POOLING: Refusals = {
    **dict.fromkeys(
        ("add_special_tokens", "normalize", "use_activation", "activation"), ((True,), _LEAVE_OUT)
    ),
    **dict.fromkeys(
        ("truncate_prompt_tokens", "max_tokens_per_doc", "truncate"), _REFUSED["truncate_prompt_tokens"]
    ),
    "embed_dtype": (("float32",), _LEAVE_OUT),
}
REFUSED_IN_TOKENIZE = {
    name: _REFUSED[name] for name in ("continue_final_message", "chat_template", "functions")
}
REFUSED_IN_MESSAGES: Refusals = {
    **dict.fromkeys(("audio", "images"), (([],), "Send text only.")),
    "function_call": ((), "Use tool_calls."),
    "prefix": ((False,), "To continue a text, use /v1/completions."),
}


def refuse_extras(shape: RequestModel, refusals: Refusals, place: str = "") -> None:
    for name, value in (shape.model_extra or {}).items():
        if name in refusals and value not in refusals[name][0]:
            raise unsupported(place + name, refusals[name][1])


def unsupported(param: str, hint: str = _LEAVE_OUT) -> RequestError:
    return RequestError(f"{param} is not supported.", param, "unsupported_parameter", hint=hint)


def _prompts(value: Any) -> list[str | list[int]]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) <= {int})

    if is_prompt(value) and value != []:
        return [value]
    if isinstance(value, list) and value and all(map(is_prompt, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of one or more of those")


Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]


class ModelBody(RequestModel):
    model: str | None = None


class PoolingBody(ModelBody):
    cache_salt: Salt = ""

    @model_validator(mode="after")
    def _honour_or_refuse(self) -> Self:
        refuse_extras(self, _REFUSED_IN_POOLING)
        return self


class StreamOptions(RequestModel):
    include_usage: bool = False


class GenerationBody(SamplingParams, ModelBody):
    model_config = RequestModel.model_config

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: Integer = 1

    @model_validator(mode="after")
    def _honour_or_refuse(self) -> Self:
        refuse_extras(self, _REFUSED)
        if self.best_of > self.n:
            raise unsupported(
                "best_of", "It may be at most n. Ask for n choices with logprobs, and pick one."
            )
        return self

    def params(self, **changes: Any) -> SamplingParams:
        given = self.model_fields_set & SamplingParams.model_fields.keys()
        return SamplingParams(**{name: getattr(self, name) for name in given} | changes)
