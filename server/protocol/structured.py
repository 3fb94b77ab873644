"""The fields that ask for structured output, and the grammar rule that they amount to."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from octavo.server.decoding.grammar import rules
from octavo.server.decoding.grammar.messages import Rule
from octavo.server.errors import RequestError
from octavo.server.protocol.json_limits import from_json
from octavo.server.protocol.validation import RequestModel, required

_ANY_OBJECT = {"type": "object"}


def _parse_if_string(value: Any) -> Any:
    return from_json(value.encode()) if isinstance(value, str) else value


# vLLM's clients may send a JSON schema as a string.
JsonSchema = Annotated[dict[str, Any], BeforeValidator(_parse_if_string)]


class NamedSchema(RequestModel):
    name: str | None = None
    definition: JsonSchema | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(NamedSchema):
    """Asks for plain text, any JSON object, or JSON that matches a schema.

    Chat has the schema under `json_schema`. /v1/responses, like llama.cpp, has it beside the type.
    """

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def to_rule(self, param: str) -> Rule | None:
        schema = (self.json_schema or self).definition
        schema_param = f"{param}.schema" if self.json_schema is None else f"{param}.json_schema.schema"
        if self.type == "text" and schema is None:
            return None
        if self.type == "json_object" and schema is None:
            return rules.json_rule(param, _ANY_OBJECT)
        strict = self.strict or (self.json_schema or self).strict
        return rules.json_rule(schema_param, required(schema, schema_param), strict=strict)


class StructuredOutputs(RequestModel):
    """Constrains the reply in one of several ways, as in vLLM."""

    model_config = ConfigDict(extra="forbid")

    json_schema: JsonSchema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = Field(None, description="In Lark.")

    def to_rules(self) -> list[Rule]:
        kinds: list[tuple[str, Any, Any]] = [
            ("json", self.json_schema, rules.json_rule),
            ("json_object", _ANY_OBJECT if self.json_object else None, rules.json_rule),
            ("regex", self.regex, rules.regex_rule),
            ("choice", self.choice, rules.choice_rule),
            ("grammar", self.grammar, rules.lark_rule),
        ]
        return [make(f"structured_outputs.{name}", value) for name, value, make in kinds if value is not None]


def content_rule(
    param: str, response_format: ResponseFormat | None, outputs: StructuredOutputs
) -> Rule | None:
    """Returns the one rule that the reply's content must follow, if any. `param` names `response_format`."""
    format_rule = response_format.to_rule(param) if response_format else None
    given = [rule for rule in (format_rule, *outputs.to_rules()) if rule]
    if len(given) > 1:
        raise RequestError(f"Give {given[0].param} or {given[1].param}, not both.", given[1].param)
    return given[0] if given else None
