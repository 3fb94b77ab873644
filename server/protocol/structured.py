"""The fields that ask for structured output."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from octavo.server.decoding.grammar import rules
from octavo.server.decoding.grammar.messages import Rule
from octavo.server.errors import RequestError
from octavo.server.protocol.json_limits import from_json
from octavo.server.protocol.validation import RequestModel, required

_ANY_OBJECT = {"type": "object"}


def _parsed(value: Any) -> Any:
    return from_json(value.encode()) if isinstance(value, str) else value


Schema = Annotated[dict[str, Any], BeforeValidator(_parsed)]  # vLLM's clients may send it as a string


class NamedSchema(RequestModel):
    name: str | None = None
    definition: Schema | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """Chat has the schema under `json_schema`. /v1/responses, like llama.cpp, has it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def rule(self, param: str) -> Rule | None:
        nested = self.json_schema is not None
        schema, place = (self.json_schema or self).definition, f"{param}{'.json_schema' * nested}.schema"
        if self.type == "text" and schema is None:
            return None
        if self.type == "json_object" and schema is None:
            return rules.json_rule(param, _ANY_OBJECT)
        return rules.json_rule(place, required(schema, place))


class StructuredOutputs(RequestModel):
    model_config = ConfigDict(extra="forbid")

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = Field(None, description="In Lark.")

    def rules(self) -> list[Rule]:
        kinds: list[tuple[str, Any, Any]] = [
            ("json", self.json_schema, rules.json_rule),
            ("json_object", _ANY_OBJECT if self.json_object else None, rules.json_rule),
            ("regex", self.regex, rules.regex_rule),
            ("choice", self.choice, rules.choice_rule),
            ("grammar", self.grammar, rules.lark_rule),
        ]
        return [make(f"structured_outputs.{name}", value) for name, value, make in kinds if value is not None]


def content_rule(param: str, asked: ResponseFormat | None, outputs: StructuredOutputs) -> Rule | None:
    given = [rule for rule in (asked and asked.rule(param), *outputs.rules()) if rule]
    if len(given) > 1:
        raise RequestError(f"Give {given[0].param} or {given[1].param}, not both.", given[1].param)
    return given[0] if given else None
