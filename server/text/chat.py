"""A conversation, and how one model's template turns it into a prompt."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from octavo.server.errors import RequestError
from octavo.server.text.reply_formats import tools_as_text
from octavo.server.text.reply_formats.reply_form import END_THINK, THINK, Reasoning
from octavo.server.text.reply_formats.tool_syntax import HERMES, syntax_of
from octavo.server.text.template import ChatTemplate, Message


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # refuse a schema that cannot be enforced whole

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # by default, all
    parallel: bool = True
    variables: dict[str, Any] = field(default_factory=dict)  # for the template

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)


class ChatFormat:
    """What a template can do is found by rendering trial conversations, not from the model's name."""

    def __init__(self, templates: Mapping[str, ChatTemplate], escape: Callable[[str], str]) -> None:
        self._plain, self._escape = templates["default"], escape
        self._for_tools = templates.get("tool_use", self._plain)
        self._has_system = "?system" in _trial(self._plain, [_said("system"), _said("user")])
        doubled = _trial(self._plain, [_said("system"), _said("system"), _said("user")])
        self._one_system = doubled.count("?system") < 2
        self._reasons = THINK in self._plain.source or END_THINK in self._plain.source

        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "trial", "arguments": {"a": 1}}}
        turns = [_said("user"), {"role": "assistant", "content": "", "tool_calls": [call]}]
        turns.append(_said("tool") | {"tool_call_id": call["id"], "name": "trial"})
        rendered = _trial(self._for_tools, turns, tools=[Tool("trial", "?described").for_template()])
        own = syntax_of(rendered, "trial") if "?described" in rendered and "?tool" in rendered else None
        self._knows_tools, self.syntax = own is not None, own or HERMES

    def render(self, chat: Chat) -> str:
        """For `Tokenizer.encode_escaped`. Tools that may not be called are not shown."""
        shown = [tool.for_template() for tool in chat.tools if chat.tool_choice != "none"]
        messages, tools, variables = self._escaped([chat.messages, shown, chat.variables])
        messages = _one_system(messages) if self._one_system else messages
        if not self._knows_tools:
            return self._plain.render(tools_as_text.rewrite(messages, tools, self._has_system), variables)
        own = list(_one_call_each(messages)) if self.syntax.one_call_a_message else messages
        own = list(map(_with_short_ids, own)) if self.syntax.short_ids else own
        template = self._for_tools if tools or chat.has_calls else self._plain
        try:
            return template.render(own, variables | {"tools": tools or None})
        except RequestError:
            if not chat.has_calls:
                raise
            # Some templates refuse a call that has no result, or calls when there are no tools.
            return template.render(
                tools_as_text.rewrite(messages, [], self._has_system), variables | {"tools": tools}
            )

    def reasoning(self, prompt: str, *, forced: bool) -> Reasoning:
        """A reply whose form is forced has room for reasoning only if the model is one that reasons."""
        end = prompt.rstrip()
        if end.endswith(THINK):
            return Reasoning.BEGUN
        if end.endswith(END_THINK) or (forced and not self._reasons):
            return Reasoning.NEVER
        return Reasoning.POSSIBLE

    def _escaped(self, value: Any) -> Any:
        match value:
            case str():
                return self._escape(value)
            case list():
                return [self._escaped(item) for item in value]
            case dict():
                return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return value


def _said(role: str) -> Message:
    return {"role": role, "content": f"?{role}"}


def _trial(template: ChatTemplate, messages: list[Message], **variables: Any) -> str:
    try:
        return template.render(messages, variables)
    except RequestError:
        return ""


def _one_system(messages: list[Message]) -> list[Message]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    merged = [leading[0] | {"content": "\n\n".join(each["content"] for each in leading)}] if leading else []
    return merged + messages[len(leading) :]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        yield from [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _with_short_ids(message: Message) -> Message:
    def short(name: str) -> str:
        return name if re.fullmatch("[A-Za-z0-9]{9}", name) else hashlib.sha256(name.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return (
        message | {"tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message
    )
