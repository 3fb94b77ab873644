"""Tools as Anthropic's clients define them, and which of them the model is offered."""

import json
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from octavo.server.errors import RequestError
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import Chat, Tool

MAX_TOOLS = 512
# The client runs these, but sends no schema, because Claude was trained on them. Each type ends in a date.
_TYPES_WITHOUT_SCHEMAS = ("bash_", "browser_", "computer_", "memory_", "text_editor_")
_HOSTED_SEARCH = "tool_search_tool_"


class ToolDefinition(RequestModel):
    type: str = "custom"
    name: str | None = Field(None, pattern=r"^[\w.:/-]{1,128}$")
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = []
    strict: bool = False
    defer_loading: bool = Field(False, description="The model sees the tool only once a message loads it.")

    @property
    def is_hosted(self) -> bool:
        """Whether Anthropic's servers would run the tool, as they do `web_search`."""
        return self.type != "custom" and not self.type.startswith(_TYPES_WITHOUT_SCHEMAS)

    def to_tool(self, param: str) -> Tool:
        if self.type != "custom":
            fault = f"{param}: only Anthropic's models know the schema of {self.type!r:.60}."
            hint = "Send the tool with an input_schema and no type."
            raise RequestError(fault, f"{param}.type", hint=hint)
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        name = required(self.name, f"{param}.name")
        return Tool(name, description, required(self.input_schema, f"{param}.input_schema"), self.strict)


class ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Toolbox:
    """A request's tools, which its messages may load, add to and withdraw.

    A tool that comes in mid-conversation is defined where it came, and not in the list at the top of the
    prompt. Changing that list would lose the whole cached prefix.
    """

    def __init__(self, definitions: list[ToolDefinition], choice: ToolChoice) -> None:
        self._choice = choice
        self._forced = required(choice.name, "tool_choice.name") if choice.type == "tool" else None
        self._hosted = {each.name for each in definitions if each.is_hosted}
        self._tools: dict[str, Tool] = {}
        self._unavailable: set[str] = set()  # not loaded yet, or withdrawn
        self._defined_in_messages: set[str] = set()
        # Octavo runs no hosted search, so the tools that wait for one would never be loaded.
        may_defer = not any(each.type.startswith(_HOSTED_SEARCH) for each in definitions)
        for number, definition in enumerate(definitions):
            if definition.is_hosted:
                continue
            tool = definition.to_tool(f"tools[{number}]")
            if tool.name in self._tools:
                raise RequestError(f"Two tools are named {tool.name}. Rename one.", "tools")
            if definition.defer_loading and may_defer and tool.name != self._forced:
                tool = replace(tool, listed=False)
                self._unavailable.add(tool.name)
            self._tools[tool.name] = tool

    def load(self, name: str) -> str:
        """Makes a tool available, and returns the text that tells the model of it."""
        tool = self._tools.get(name)
        if tool is None:  # clients keep their history when a tool's provider goes away
            return f"The tool {name} is not available."
        self._unavailable.discard(name)
        if tool.listed or name in self._defined_in_messages:
            return f"The tool {name} is available."
        self._defined_in_messages.add(name)
        definition = json.dumps(tool.for_template()["function"], ensure_ascii=False)
        return f"The tool {name} is available:\n{definition}"

    def add(self, definition: ToolDefinition, param: str) -> str:
        """Like `load`, for a tool that a message defines."""
        if definition.is_hosted:
            fault = f"{param}: Octavo cannot run the server tool {definition.type!r:.60}."
            raise RequestError(fault, param, hint="Leave it out.")
        tool = replace(definition.to_tool(param), listed=False)
        known = self._tools.setdefault(tool.name, tool)
        if replace(known, listed=False) != tool:
            raise RequestError(f"{param}: another tool is named {tool.name}. Rename one.", param)
        if len(self._tools) > MAX_TOOLS:
            raise RequestError(f"{param}: a request may have at most {MAX_TOOLS} tools.", param)
        return self.load(tool.name)

    def withdraw(self, name: str) -> str:
        self._unavailable.add(name)
        return f"The tool {name} is no longer available."

    def offer(self, chat: Chat) -> Chat:
        """Returns the chat with the tools as they stand after its last message, and the choice among them."""
        available = [name for name in self._tools if name not in self._unavailable]
        is_required = self._choice.type in ("any", "tool")
        forces_hosted = self._forced in self._hosted if self._forced else self._hosted and not available
        if is_required and forces_hosted:
            fault = "tool_choice requires a server tool, and Octavo cannot run those."
            raise RequestError(fault, "tool_choice", hint="Offer a tool that the client runs.")
        if self._forced in self._unavailable:
            raise RequestError(f"tool_choice names {self._forced!r:.100}, which was removed.", "tool_choice")
        return replace(
            chat,
            tools=list(self._tools.values()),
            tool_choice="required" if is_required else "none" if self._choice.type == "none" else "auto",
            allowed_tools=available if self._forced is None else [self._forced],
            parallel=self._forced is None and not self._choice.disable_parallel_tool_use,
        )
