"""Turns a chat into a prompt, and works around what the model's chat template cannot do.

`ChatFormat.render` is Octavo's `apply_chat_template`.
"""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo.model.tokenizer import Tokenizer
from octavo.server.errors import RequestError
from octavo.server.text.chat import REASONING_EFFORTS, Chat, Message
from octavo.server.text.reply_formats import detection
from octavo.server.text.reply_formats.known import HERMES, KNOWN_FORMATS
from octavo.server.text.reply_formats.reply_form import Start
from octavo.server.text.reply_formats.reply_format import THINK
from octavo.server.text.templating import tools_as_text, turns
from octavo.server.text.templating.capabilities import Capabilities
from octavo.server.text.templating.parts import with_placeholders
from octavo.server.text.templating.template import ChatTemplate, TemplateRefusal

log = logging.getLogger("octavo")


class ChatFormat:
    """One model's chat templates, what they can render, and the format of its replies."""

    def __init__(
        self,
        templates: Mapping[str, ChatTemplate],
        tokenizer: Tokenizer,
        reply_format: str = "auto",
        image_placeholder: str = "",
    ) -> None:
        """`reply_format` may name one of `KNOWN_FORMATS`, in place of what the template shows.

        A model that sees has an `image_placeholder`, which stands for each image in a rendered prompt.
        """
        self._escape = tokenizer.escape  # which keeps the user's text from being tokenized as control tokens
        self._image_placeholder = image_placeholder
        self._plain = self._with_tools = Capabilities(templates["default"], image_placeholder)
        if "tool_use" in templates:
            self._with_tools = Capabilities(templates["tool_use"], image_placeholder)
        self._has_warned = False

        can = self._with_tools
        controls = {_spelling(tokenizer, token): token for token in tokenizer.control_tokens}
        ends = [_spelling(tokenizer, token) for token in tokenizer.end_tokens]
        found = detection.detect(can.render, can.template.source, [end for end in ends if end])
        self.reply_format = found.format
        self._reasons = found.has_reasoning
        self._is_chosen = reply_format != "auto"
        self._is_native = found.has_tools or self._is_chosen  # the tool syntax is the model's own
        if self._is_chosen:
            known = KNOWN_FORMATS[reply_format].format
            has_own_markers = known.reasoning != THINK
            self.reply_format = known if has_own_markers else replace(found.format, tools=known.tools)
            self._reasons |= has_own_markers
        elif can.tools_variable and not can.calls:
            syntax = detection.syntax_by_signs(can.template.source, "\n".join(controls))
            self.reply_format = replace(found.format, tools=syntax or HERMES)
            self._is_native = syntax is not None

        def tokens_in(patterns: list[str]) -> dict[str, int]:
            text = "\n".join(patterns)
            return {
                each: token for each, token in controls.items() if each and each in text and each not in ends
            }

        # The control tokens of the format, by their spellings: those of any reply, and all of them.
        self.text_markers = tokens_in(list(self.reply_format.text_patterns()))
        self.markers = self.text_markers | tokens_in(list(self.reply_format.tools.patterns()))

    @property
    def description(self) -> str:
        """Names the reply format, and says if it is not the model's own."""
        reply_format = self.reply_format
        known = (name for name, each in KNOWN_FORMATS.items() if each.format.tools == reply_format.tools)
        name = next(known, None)
        text = f"{name} ({reply_format.description})" if name else reply_format.description
        if self._is_chosen:
            text += ", by --reply-format"
        elif not self._is_native:
            knows_tools = self._with_tools.tools_variable or self._with_tools.calls
            reason = (
                "Octavo cannot read the template's tool syntax"
                if knows_tools
                else "the template has no tools"
            )
            text += f", a fallback because {reason}"
        elif not self._with_tools.tools_variable:
            text += ", with the tools listed by Octavo"
        return text + (
            f"; reasoning in {reply_format.reasoning.starts[0].strip()!r}" if self._reasons else ""
        )

    def render(self, chat: Chat) -> str:
        """Applies the chat template, and returns a prompt for `Tokenizer.encode_escaped`.

        With `tool_choice="none"`, the model is not shown the tools.
        """
        tools = [tool.for_template() for tool in chat.tools if tool.listed and chat.tool_choice != "none"]
        can = self._with_tools if tools or chat.has_calls else self._plain
        messages = chat.messages
        if self.reply_format.tools.members:
            messages = [turns.with_arguments_as_objects(message) for message in messages]
        messages = [with_placeholders(each, self._image_placeholder) for each in self._escape_all(messages)]
        variables = self._fitted_variables(self._escape_all(chat.variables), can)
        if not chat.continues:
            return self._render(messages, self._escape_all(tools), variables, can)

        # As in transformers, the prompt is cut where the last message's text ends.
        *earlier, last = messages
        key = "reasoning_content" if _continues_reasoning(last) else "content"
        mark = f"end{secrets.token_hex(8)}"
        marked = [*earlier, last | {key: last[key] + mark}]
        prompt = self._render(
            marked, self._escape_all(tools), variables | {"add_generation_prompt": False}, can
        )
        if mark not in prompt:
            raise RequestError(
                "The chat template leaves out the message that is to be continued.", "messages"
            )
        return prompt.partition(mark)[0]

    def start_of_reply(self, chat: Chat, prompt: str, *, forced: bool) -> Start:
        """Says where in its format the reply to a chat starts, given its prompt.

        `forced` means that the reply must be structured output or a tool call. Its grammar then leaves room
        for reasoning only if this is a reasoning model.
        """
        reply_format = self.reply_format
        starts = tuple(start.strip() for start in reply_format.reasoning.starts)
        end = reply_format.reasoning.end.strip()
        if chat.continues:
            last = chat.messages[-1]
            is_open = last["content"].lstrip().startswith(starts) and end not in last["content"]
            return Start.REASONING if is_open or _continues_reasoning(last) else Start.CONTENT
        prompt = prompt.rstrip()
        if reply_format.content and prompt.endswith(
            tuple(each.strip() for each in reply_format.content.starts)
        ):
            return Start.CONTENT
        if prompt.endswith(starts):
            return Start.REASONING
        # Where the content is marked, the reasoning may end as any message does.
        is_closed = prompt.endswith(end) and (
            reply_format.content is None or prompt.removesuffix(end).rstrip().endswith(starts)
        )
        return Start.ANSWER if is_closed or (forced and not self._reasons) else Start.TURN

    def _render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        can: Capabilities,
    ) -> str:
        """Leaves as much to the template as it takes, and writes the rest into the messages."""
        lists_tools = self._is_native and bool(can.tools_variable)
        # Some templates refuse a call that has no result, or fail on a schema that they do not expect.
        attempts = [(lists_tools, self._is_native and (lists_tools or can.calls))]
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            attempts.append((lists_tools, False))
        if tools:
            attempts.append((False, False))
        errors = []
        for native_tools, native_calls in dict.fromkeys(attempts):
            fitted = self._fitted(messages, [] if native_tools else tools, can, native_calls)
            try:
                prompt = _applied(can, fitted, tools if native_tools else [], variables)
            except TemplateRefusal as error:
                errors.append(error)
                continue
            if errors and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "The chat template refused a request's tools or calls, so they went in as plain text"
                )
            return prompt
        raise errors[0]

    def _fitted(
        self,
        messages: list[Message],
        unlisted_tools: list[dict[str, Any]],
        can: Capabilities,
        native_calls: bool,
    ) -> list[Message]:
        syntax = self.reply_format.tools
        if not (native_calls and can.results):
            messages = tools_as_text.with_results_as_text(messages)
        elif not can.results_without_calls:
            messages = tools_as_text.with_results_as_text(messages, only_strays=True)
        if not (native_calls and can.calls):
            messages = tools_as_text.with_calls_as_text(messages, syntax)
        if unlisted_tools:
            messages = turns.with_systems_fitted(messages, can)
            messages = tools_as_text.with_tools_as_text(messages, unlisted_tools, syntax)
        return turns.with_calls_fitted(turns.with_turns_fitted(messages, can), can)

    def _fitted_variables(self, variables: dict[str, Any], can: Capabilities) -> dict[str, Any]:
        """Spells the switch for reasoning as the template does, and takes its nearest effort."""
        if "enable_thinking" in variables:
            variables = {can.thinking_variable: variables["enable_thinking"]} | variables
        efforts = [each for each in can.efforts if each in self.reply_format.efforts]
        if efforts and (effort := variables.get("reasoning_effort")) in REASONING_EFFORTS:
            rank = REASONING_EFFORTS.index
            nearest = min(reversed(efforts), key=lambda each: abs(rank(each) - rank(effort)))
            variables = variables | {"reasoning_effort": nearest}
        return variables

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


def _applied(
    can: Capabilities, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
) -> str:
    """No tools are None, as in transformers, but some templates for tool use then need an empty list."""
    messages = [can.content.apply(message) for message in messages]
    if not tools:
        try:
            return can.template.render(messages, variables)
        except TemplateRefusal:
            if not can.tools_variable:
                raise
    return can.template.render(messages, variables | {can.tools_variable: tools})


def _continues_reasoning(message: Message) -> bool:
    return not message["content"] and "reasoning_content" in message


def _spelling(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.to_bytes([token]).decode(errors="replace")
