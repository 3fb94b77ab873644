"""Finds what a chat template can do by rendering probe conversations, and never from a model's name."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from octavo.server.errors import RequestError
from octavo.server.text.chat import REASONING_EFFORTS, Message, Tool
from octavo.server.text.reply_formats.patterns import tags
from octavo.server.text.templating.parts import ContentShape
from octavo.server.text.templating.template import ChatTemplate, TemplateRefusal

ReasoningKey = Literal["reasoning_content", "thinking", "reasoning", "blocks"]
_REASONING_KEYS: tuple[ReasoningKey, ...] = ("reasoning_content", "thinking", "reasoning", "blocks")
_MOST_RUNAWAYS = 3  # each takes the whole time limit, and there are about a hundred probes
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": []}
_TOOLS = [Tool("probe", "?described", _PARAMETERS).for_template()]


@dataclass(frozen=True)
class ReplyShape:
    """How a template wants the assistant's past messages, where that departs from OpenAI's way."""

    reasoning_key: ReasoningKey = "reasoning_content"  # with "blocks", the content is a list of parts
    needs_reasoning: bool = False  # even if it is empty
    arguments_as_text: bool = False
    # When a message with calls has None for content. Some templates ignore the calls of any other.
    null_content: Literal["never", "if empty", "always"] = "never"

    def apply(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        message = ({"reasoning_content": ""} if self.needs_reasoning else {}) | message
        if "tool_calls" in message:
            if self.arguments_as_text:
                message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
            if self.null_content == "always" or (self.null_content == "if empty" and not message["content"]):
                message["content"] = None
        if reasoning := message.get("reasoning_content"):
            if self.reasoning_key == "blocks":
                text = [{"type": "text", "text": message["content"]}] if message["content"] else []
                message["content"] = [{"type": "thinking", "thinking": reasoning}, *text]
            else:
                message[self.reasoning_key] = reasoning
        return message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


class Capabilities:
    """What one template renders whole and in its place. It drops or refuses the rest."""

    def __init__(self, template: ChatTemplate, image_placeholder: str = "") -> None:
        self.template = template
        self._runaways = 0
        self.shape = ReplyShape()
        self.tools_variable = ""
        self.content = ContentShape()
        self._find_content_shape()
        self.tools_variable = self._find_tools_variable()  # empty if it lists no tools

        system = _turn("system")
        user = _turn("user")
        assistant = _turn("assistant")
        later = _turn("user", "?later")
        self.shape = ReplyShape(needs_reasoning=not self.render([user, assistant, later]))
        self.system = "?system" in self.render([system, user])
        self.several_systems = self._shows([system, _turn("system", "?second"), user], "?system", "?second")
        late = [system, user, assistant, _turn("system", "?second"), later]
        self.late_system = self._shows(late, "?assistant", "?second", "?later") and self._shows(
            late, "?system"
        )
        repeats = [user, later, assistant, _turn("assistant", "?second"), user]
        self.repeated_roles = self._shows(repeats, "?user", "?later", "?assistant", "?second")
        self.assistant_first = self._shows([assistant, user], "?assistant")

        self.calls = self._find_call_shape()
        self._find_reasoning_key()
        caller = _calls("?first") if self.calls else assistant
        self.results = self._shows([user, caller, _result(0)], "?tool")
        self.results_without_calls = self._shows([user, _result(0)], "?tool")
        self.long_ids = self._shows(
            [user, _calls("?first", prefix="a_longer_"), _result(0, "a_longer_")], "?tool"
        )
        self.parallel_calls = self._shows(
            [user, _calls("?first", "?second"), _result(0), _result(1)], "?second"
        )
        self.user_after_result = self._shows([user, caller, _result(0), later], "?tool", "?later")
        # Mistral's put the system message before the last message, but only if that is the user's.
        self.system_before_any_turn = "?system" in self.render([system, user, assistant])
        # A user turn after a run of calls changes how the run is rendered, if the system's text then moves or
        # if the calls lose their reasoning.
        loop = [user, caller | {"reasoning_content": "?thought"}, _result(0)]
        drops_reasoning = self._shows(loop, "?thought") and not self._shows([*loop, later], "?thought")
        self.user_ends_loop = drops_reasoning or (self.system and not self.system_before_any_turn)
        talker = caller | {"content": "?assistant", "reasoning_content": "?thought"}
        self.text_beside_reasoning = bool(self.render([user, talker, _result(0)]))
        # Gemma 4's puts a message's text after its calls' results, and then opens no turn for a reply.
        self.text_follows_results = self._shows([user, talker, _result(0)], "?thought", "?tool", "?assistant")

        if image_placeholder:
            self._find_roles_with_images(
                image_placeholder, {"user": [user], "tool": [user, caller, _result(0)]}
            )

        # Some templates call their switch for reasoning `thinking`.
        switches = (name for name in ("enable_thinking", "thinking") if self._depends_on(name))
        self.thinking_variable = next(switches, "enable_thinking")
        self.efforts = [each for each in REASONING_EFFORTS if self.render([user], reasoning_effort=each)]

    def render(self, messages: list[Message], tools: list[dict[str, Any]] = _TOOLS, **variables: Any) -> str:
        """Renders a probe conversation. The result is empty if the template refuses it."""
        if self._runaways == _MOST_RUNAWAYS:
            return ""
        if self.tools_variable:
            variables[self.tools_variable] = tools
        try:
            shaped = [self.content.apply(self.shape.apply(message)) for message in messages]
            return self.template.render(shaped, variables)
        except TemplateRefusal:
            return ""
        except RequestError:
            self._runaways += 1
            return ""

    def _shows(self, messages: list[Message], *texts: str) -> bool:
        """Says whether the prompt has these texts, in this order."""
        return re.search(".*".join(map(re.escape, texts)), self.render(messages), re.DOTALL) is not None

    def _depends_on(self, switch: str) -> bool:
        return len({self.render([_turn("user")], _TOOLS, **{switch: state}) for state in (False, True)}) > 1

    def _find_content_shape(self) -> None:
        if not self._shows([_turn("user")], "?user"):
            self.content = ContentShape(needs_parts=True)
            self.content = ContentShape(needs_parts=self._shows([_turn("user")], "?user"))

    def _find_roles_with_images(self, placeholder: str, chats: dict[str, list[Message]]) -> None:
        """Finds the roles whose images the template writes in their places. Each chat ends with its role."""
        self.content = replace(self.content, placeholder=placeholder, roles_with_images=tuple(chats))
        texts = ("?before", placeholder, "?after")
        roles = [
            role
            for role, (*earlier, last) in chats.items()
            if self._shows([*earlier, last | {"content": "".join(texts)}], *texts)
        ]
        self.content = replace(self.content, roles_with_images=tuple(roles))

    def _find_tools_variable(self) -> str:
        for name in dict.fromkeys(["tools", *re.findall(r"\b\w+_tools\b", self.template.source)]):
            self.tools_variable = name
            if self._shows([_turn("user")], "?described"):
                return name
        return ""

    def _find_call_shape(self) -> bool:
        """Sets the first shape in which a call is rendered, and says whether there is one."""
        plain = self.shape
        chats = [[_turn("user"), _calls("?first"), *results] for results in ([_result(0)], [])]
        for null_content in ("never", "always"):
            for as_text in (False, True):
                self.shape = replace(plain, arguments_as_text=as_text, null_content=null_content)
                if chat := next((each for each in chats if self._shows(each, "?first")), None):
                    self._prefer_null_content(chat)
                    return True
        self.shape = plain
        return False

    def _prefer_null_content(self, chat: list[Message]) -> None:
        """Chooses None for no content, if the template would write a marked block for an empty string."""
        shape = self.shape
        with_empty_text = self.render(chat)
        self.shape = replace(shape, null_content="if empty")
        is_shorter = self._shows(chat, "?first") and len(tags(self.render(chat))) < len(tags(with_empty_text))
        self.shape = self.shape if is_shorter else shape

    def _find_reasoning_key(self) -> None:
        thinkers = [_turn("assistant"), *([_calls("?first")] if self.calls else [])]
        shape = self.shape
        for key in _REASONING_KEYS:
            self.shape = replace(shape, reasoning_key=key)
            for thinker in thinkers:
                messages = [_turn("user"), thinker | {"reasoning_content": "?thought"}]
                # After a quote, it is only the template printing a list that it did not expect.
                if re.search(r"""[^'"]\?thought""", self.render(messages, add_generation_prompt=False)):
                    return
        self.shape = shape


def _turn(role: str, content: str = "") -> Message:
    """Makes a message whose content, such as "?system", can be searched for in the rendered prompt."""
    return {"role": role, "content": content or f"?{role}"}


def _calls(*values: str, prefix: str = "") -> Message:
    functions = [{"name": "probe", "arguments": {"a": value}} for value in values]
    calls = [
        {"id": f"{prefix}call{n:05}", "type": "function", "function": each}
        for n, each in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(index: int, prefix: str = "") -> Message:
    return _turn("tool") | {"tool_call_id": f"{prefix}call{index:05}"}
