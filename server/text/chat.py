"""Turns a chat into a prompt, and works around what the model's chat template cannot do.

`ChatFormat.render` is Octavo's `apply_chat_template`. The Jinja rendering itself is in `template.py`.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from octavo.server.errors import RequestError
from octavo.server.text.reply_formats.reply_form import END_THINK, THINK, Reasoning
from octavo.server.text.reply_formats.tool_syntax import HERMES, ToolSyntax, find_tool_syntax
from octavo.server.text.reply_formats.tools_as_text import tools_as_text
from octavo.server.text.template import ChatTemplate, Message


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # whether to refuse a schema that cannot be enforced in full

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

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)


class ChatFormat:
    """One model's chat templates, and what they support: system messages, reasoning and tool calls.

    The capabilities are found by rendering probe conversations, and never from the model's name.
    """

    def __init__(self, templates: Mapping[str, ChatTemplate], escape: Callable[[str], str]) -> None:
        """`escape` keeps the user's text from being tokenized as control tokens."""
        self._escape = escape
        self._default_template = templates["default"]
        self._tool_template = templates.get("tool_use", self._default_template)

        self._supports_system = _rendered_system_messages(self._default_template, 1) > 0
        self._merges_system_messages = _rendered_system_messages(self._default_template, 2) < 2
        source = self._default_template.source
        self._supports_reasoning = THINK in source or END_THINK in source
        native_syntax = _native_tool_syntax(self._tool_template)
        self._supports_tools = native_syntax is not None
        self.syntax = native_syntax or HERMES

    def render(self, chat: Chat) -> str:
        """Applies the chat template, and returns a prompt for `Tokenizer.encode_escaped`.

        With `tool_choice="none"`, the model is not shown the tools.
        """
        tools = [] if chat.tool_choice == "none" else [tool.for_template() for tool in chat.tools]
        tools = self._escape_all(tools)
        messages = self._escape_all(chat.messages)
        variables = self._escape_all(chat.variables)
        if self._merges_system_messages:
            messages = _merge_system_messages(messages)
        if not self._supports_tools:
            plain_messages = tools_as_text(messages, tools, supports_system=self._supports_system)
            return self._default_template.render(plain_messages, variables)

        native_messages = messages
        if self.syntax.one_call_per_message:
            native_messages = list(_split_parallel_calls(native_messages))
        if self.syntax.short_call_ids:
            native_messages = [_with_short_call_ids(message) for message in native_messages]
        template = self._tool_template if tools or chat.has_calls else self._default_template
        try:
            return template.render(native_messages, variables | {"tools": tools or None})
        except RequestError:
            if not chat.has_calls:
                raise
            # Some templates refuse a call that has no result, or calls when there are no tools.
            plain_messages = tools_as_text(messages, [], supports_system=self._supports_system)
            return template.render(plain_messages, variables | {"tools": tools})

    def reasoning(self, prompt: str, *, forced: bool) -> Reasoning:
        """Says whether the reply to this prompt starts inside a reasoning block, may open one, or has none.

        `forced` means that the reply must be structured output or a tool call. Its grammar then leaves room
        for reasoning only if this is a reasoning model.
        """
        prompt = prompt.rstrip()
        if prompt.endswith(THINK):
            return Reasoning.BEGUN
        if prompt.endswith(END_THINK) or (forced and not self._supports_reasoning):
            return Reasoning.NEVER
        return Reasoning.POSSIBLE

    def _escape_all(self, value: Any) -> Any:
        """Escapes every string in a JSON value, keys included."""
        match value:
            case str():
                return self._escape(value)
            case list():
                return [self._escape_all(item) for item in value]
            case dict():
                return {self._escape_all(key): self._escape_all(item) for key, item in value.items()}
        return value


def _probe_message(role: str) -> Message:
    """Makes a message whose content, such as "?system", can be searched for in the rendered prompt."""
    return {"role": role, "content": f"?{role}"}


def _render_probe(template: ChatTemplate, messages: list[Message], **variables: Any) -> str:
    """Renders a probe conversation. The result is empty if the template refuses it."""
    try:
        return template.render(messages, variables)
    except RequestError:
        return ""


def _rendered_system_messages(template: ChatTemplate, count: int) -> int:
    """Gives the template `count` system messages, and counts how many reach the prompt."""
    messages = [_probe_message("system") for _ in range(count)]
    return _render_probe(template, [*messages, _probe_message("user")]).count("?system")


def _native_tool_syntax(template: ChatTemplate) -> ToolSyntax | None:
    """Finds the template's own tool-call syntax. It counts only if tools and results are rendered too."""
    tool = Tool("trial", "?described")
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": tool.name, "arguments": {"a": 1}}}
    messages = [
        _probe_message("user"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        _probe_message("tool") | {"tool_call_id": call["id"], "name": tool.name},
    ]
    prompt = _render_probe(template, messages, tools=[tool.for_template()])
    if "?described" in prompt and "?tool" in prompt:
        return find_tool_syntax(prompt, tool.name)
    return None


def _merge_system_messages(messages: list[Message]) -> list[Message]:
    """Joins the leading system messages into one, for a template that would drop or refuse a second."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if not leading:
        return messages
    content = "\n\n".join(message["content"] for message in leading)
    return [leading[0] | {"content": content}, *messages[len(leading) :]]


def _split_parallel_calls(messages: list[Message]) -> Iterator[Message]:
    """Gives each tool call a message of its own."""
    for message in messages:
        if calls := message.get("tool_calls"):
            yield from (message | {"tool_calls": [call]} for call in calls)
        else:
            yield message


def _with_short_call_ids(message: Message) -> Message:
    if "tool_calls" in message:
        calls = [call | {"id": _short_call_id(call["id"])} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    if "tool_call_id" in message:
        return message | {"tool_call_id": _short_call_id(message["tool_call_id"])}
    return message


def _short_call_id(call_id: str) -> str:
    """Maps an id to nine letters or digits, as Mistral's templates demand. Equal ids stay equal."""
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
