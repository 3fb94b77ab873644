"""The fields that offer tools, and the rest of what makes a chat besides its messages.

Chat nests a function under `function`, and /v1/responses has it beside the type. Both routes take both.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from octavo.server.decoding.sampling.params import Integer
from octavo.server.errors import RequestError
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import Chat, Message, Tool

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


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

    def to_tool(self, param: str) -> Tool:
        function = self.function or self
        name = required(function.name, f"{param}.function.name" if self.function else f"{param}.name")
        return Tool(name, function.description, function.parameters, function.strict)


class Allowed(RequestModel):
    """Says whether the model may or must call a tool, and which tools it may choose from."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: list[ToolSpec] | None = None


class ToolChoice(Allowed, Function):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: Allowed | None = None


def _as_object(choice: Any) -> Any:
    """Expands a `tool_choice` that is a string into the object that means the same."""
    if isinstance(choice, dict):
        return choice
    if choice not in ("none", "auto", "required"):
        raise ValueError('must be "none", "auto", "required" or an object that names a function')
    return {"type": "allowed_tools", "mode": choice}


class ChatFields(RequestModel):
    """The tools and template variables of a chat, in every body that has a conversation."""

    tools: list[ToolSpec] = Field([], max_length=512)
    tool_choice: Annotated[
        ToolChoice,
        BeforeValidator(_as_object, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice),
    ] = ToolChoice(type="allowed_tools")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    thinking_token_budget: Integer | None = Field(None, ge=-1, description="-1 is no limit.")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _refuse_reserved_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in ("messages", "tools"):
            if variables.get(name) is not None:
                raise ValueError(f"{name} belongs at the top level of the body")
        return {name: value for name, value in variables.items() if value is not None}

    def build_chat(
        self, messages: list[Message], effort: ReasoningEffort | None = None, **variables: Any
    ) -> Chat:
        """Joins these fields with the messages. `chat_template_kwargs` wins over the other variables."""
        if effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        variables |= self.chat_template_kwargs
        self._check_continuation(messages)
        budget = self.thinking_token_budget
        if variables.get("enable_thinking") is False and effort == "none":
            budget = 0  # for the templates that have no switch
        chat = Chat(
            messages,
            _to_tools(self.tools, "tools"),
            variables=variables,
            continues=self.continue_final_message,
            reasoning_budget=None if budget == -1 else budget,
        )
        choice = self.tool_choice
        if choice.type == "function":
            name = required((choice.function or choice).name, "tool_choice.function.name")
            return replace(chat, tool_choice="required", allowed_tools=[name], parallel=False)
        allowed = choice.allowed_tools or choice
        names = None
        if allowed.tools is not None:
            names = [tool.name for tool in _to_tools(allowed.tools, "tool_choice.tools")]
        return replace(chat, tool_choice=allowed.mode, allowed_tools=names, parallel=self.parallel_tool_calls)

    def _check_continuation(self, messages: list[Message]) -> None:
        param = "continue_final_message"
        if not self.continue_final_message:
            return
        if self.add_generation_prompt:
            raise RequestError(f"Give {param} or add_generation_prompt, not both.", param)
        if not messages or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
            raise RequestError(f"{param} needs a last message from the assistant, with no tool calls.", param)


def _to_tools(specs: list[ToolSpec], param: str) -> list[Tool]:
    return [spec.to_tool(f"{param}[{number}]") for number, spec in enumerate(specs)]
