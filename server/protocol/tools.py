"""The fields that offer tools, and the rest of what makes a chat besides its messages.

Chat nests a function under `function`, and /v1/responses has it beside the type. Both routes take both.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import Chat, Tool
from octavo.server.text.template import Message

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]


class Function(RequestModel):
    name: str | None = Field(None, pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ToolSpec(Function):
    type: str = "function"
    function: Function | None = None

    @field_validator("type")
    @classmethod
    def _only_functions(cls, kind: str) -> str:
        if kind != "function":
            raise ValueError(f"tools of type {kind!r:.40} are not supported; send function tools only")
        return kind

    def tool(self, param: str) -> Tool:
        function = self.function or self
        name = required(function.name, f"{param}{'.function' * bool(self.function)}.name")
        return Tool(name, function.description, function.parameters, function.strict)


class Allowed(RequestModel):
    mode: Literal["none", "auto", "required"] = "auto"
    tools: list[ToolSpec] | None = None


class ToolChoice(Allowed, Function):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: Allowed | None = None


def _as_object(choice: Any) -> Any:
    if isinstance(choice, dict):
        return choice
    if choice not in ("none", "auto", "required"):
        raise ValueError('must be "none", "auto", "required" or an object that names a function')
    return {"type": "allowed_tools", "mode": choice}


class ChatFields(RequestModel):
    tools: list[ToolSpec] = Field([], max_length=512)
    tool_choice: Annotated[
        ToolChoice,
        BeforeValidator(_as_object, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice),
    ] = ToolChoice(type="allowed_tools")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _no_second_copies(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in ("messages", "tools"):
            if variables.get(name) is not None:
                raise ValueError(f"{name} belongs at the top level of the body")
        return {name: value for name, value in variables.items() if value is not None}

    def chat(self, messages: list[Message], effort: Effort | None = None, **variables: Any) -> Chat:
        if effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        tools, choice = _tools(self.tools, "tools"), self.tool_choice
        variables |= self.chat_template_kwargs
        if choice.type == "function":
            name = required((choice.function or choice).name, "tool_choice.function.name")
            return Chat(messages, tools, "required", [name], parallel=False, variables=variables)
        allowed = choice.allowed_tools or choice
        names = (
            None
            if allowed.tools is None
            else [tool.name for tool in _tools(allowed.tools, "tool_choice.tools")]
        )
        return Chat(messages, tools, allowed.mode, names, self.parallel_tool_calls, variables)


def _tools(specs: list[ToolSpec], param: str) -> list[Tool]:
    return [spec.tool(f"{param}[{number}]") for number, spec in enumerate(specs)]
