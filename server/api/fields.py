"""The fields that the generating routes share, and what becomes of a field that Octavo does not have."""

from typing import Any, Self

from pydantic import model_validator

from octavo.server.api.body import Shape
from octavo.server.decoding.params import SamplingParams
from octavo.server.errors import RequestError

# Fields that would change the answer, so they are never ignored: the values that ask for nothing, and a hint.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    name: (neutral, hint)
    for names, neutral, hint in [
        ("presence_penalty frequency_penalty min_tokens top_logprobs", (0,), ""),
        ("repetition_penalty repeat_penalty typical_p best_of", (1,), ""),
        ("echo", (False,), ""),
        (
            "logprobs prompt_logprobs prediction cache_salt structured_outputs audio web_search_options",
            (),
            "",
        ),
        ("guided_json guided_regex guided_choice guided_grammar json_schema grammar", (), ""),
        ("suffix", ("",), ""),
        ("tools functions stop_token_ids chat_template_kwargs", ([], {}), ""),
        ("tool_choice function_call", ("none", "auto"), ""),
        ("response_format", ({"type": "text"},), ""),
        ("modalities", (["text"],), ""),
        ("n_predict max_new_tokens", (), "Use max_tokens."),
    ]
    for name in names.split()
}


class StreamOptions(Shape):
    include_usage: bool = False


class GenerationBody(SamplingParams, Shape):
    model_config = Shape.model_config

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _honour_or_refuse(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            neutral, hint = _REFUSED.get(name, ((value,), ""))
            if value not in neutral and value is not False:
                raise RequestError(
                    f"{name} is not supported. {hint or 'Leave it out.'}", name, "unsupported_parameter"
                )
        return self

    def params(self, **changes: Any) -> SamplingParams:
        given = self.model_fields_set & SamplingParams.model_fields.keys()
        return SamplingParams(**{name: getattr(self, name) for name in given} | changes)
