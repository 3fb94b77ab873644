"""A conversation and its tools, whichever protocol they came by."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

# A message as transformers takes it: the content is a string, and a tool call's arguments are parsed JSON.
Message: TypeAlias = dict[str, Any]
# OpenAI's, from the least.
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # whether to refuse a schema that cannot be enforced in full
    listed: bool = True  # if not, a message defines it, and the prompt's list of tools stays as it was

    def for_template(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's form, which is what chat templates expect."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Chat:
    """A request's messages and tools, whichever protocol it came by."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # the names of the tools that may be called; None allows all
    parallel: bool = True  # OpenAI's `parallel_tool_calls`
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: `chat_template_kwargs`
    continues: bool = False  # the reply goes on with the last message, which is the assistant's
    reasoning_budget: int | None = None  # the tokens after which the reasoning is closed

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)
