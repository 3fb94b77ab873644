"""The fields that several bodies share."""

from typing import Annotated, Any, Self

from pydantic import PlainValidator, model_validator

from octavo.server.decoding.sampling.params import Integer, SamplingParams
from octavo.server.protocol.refusals import REFUSED_IN_GENERATION, refuse_extras, unsupported
from octavo.server.protocol.validation import RequestModel


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


def _as_prompt_list(value: Any) -> list[str | list[int]]:
    if _is_prompt(value) and value != []:
        return [value]
    if isinstance(value, list) and value and all(map(_is_prompt, value)):
        return value
    raise ValueError("must be a string, a list of token ids, or a list of one or more of those")


# One prompt or several, each a text or a list of token ids. After validation it is always a list.
Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(_as_prompt_list, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]


class ModelBody(RequestModel):
    """A body that may name the model."""

    model: str | None = None

    @property
    def has_images(self) -> bool:
        return False


class StreamOptions(RequestModel):
    include_usage: bool = False


class GenerationBody(SamplingParams, ModelBody):
    """The fields of every route that generates text."""

    model_config = RequestModel.model_config

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: Integer = 1

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        refuse_extras(self, REFUSED_IN_GENERATION)
        if self.best_of > self.n:
            hint = "It may be at most n. Ask for n choices with logprobs, and pick one."
            raise unsupported("best_of", hint)
        return self

    def to_sampling_params(self, *, max_tokens: int | None) -> SamplingParams:
        """Copies only the fields that the client gave, so that the others take the model's defaults."""
        given = self.model_fields_set & SamplingParams.model_fields.keys()
        values = {name: getattr(self, name) for name in given}
        values["max_tokens"] = max_tokens
        return SamplingParams(**values)
