"""The keyword arguments of `LLM`'s methods: their types for a type checker, and their schema at run time."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from pydantic import BaseModel, Field, field_validator

from octavo.server.decoding.grammar.messages import Rule
from octavo.server.decoding.sampling.params import Integer
from octavo.server.library.arguments import refuse_unknown_keywords, validate_arguments
from octavo.server.protocol.logprobs import MAX_TOP_LOGPROBS
from octavo.server.protocol.structured import JsonSchema, ResponseFormat, StructuredOutputs, content_rule
from octavo.server.protocol.tools import ChatFields, ReasoningEffort, ToolSpec


class Options(TypedDict, total=False):
    logprobs: int | None
    json_schema: Mapping[str, Any] | type[BaseModel] | None
    structured_outputs: Mapping[str, Any] | None


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: ReasoningEffort | None
    thinking_token_budget: int | None
    continue_final_message: bool
    add_generation_prompt: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class ValidatedOptions(ChatFields):
    logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    json_schema: JsonSchema | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning_effort: ReasoningEffort | None = None

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[ToolSpec]) -> list[ToolSpec]:
        """A result's `ToolCall` has no place for a namespace or for free text."""
        if any(spec.type != "function" for spec in tools):
            raise ValueError("must all be function tools")
        return tools

    def to_rule(self) -> Rule | None:
        """Returns the rule that the reply's content must follow, if any."""
        response_format = None
        if self.json_schema is not None:
            response_format = ResponseFormat(type="json_schema", schema=self.json_schema)
        return content_rule("json_schema", response_format, self.structured_outputs)


def validate_options(options: Mapping[str, Any], *, chat: bool) -> ValidatedOptions:
    """Validates `ChatOptions` for a conversation, and otherwise `Options`."""
    refuse_unknown_keywords(options, list((ChatOptions if chat else Options).__annotations__))
    schema = options.get("json_schema")
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        options = {**options, "json_schema": schema.model_json_schema()}
    return validate_arguments(ValidatedOptions, **options)
