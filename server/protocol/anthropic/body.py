"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.grammar.messages import Rule
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.protocol.anthropic.reply import MessageEncoder
from octavo.server.protocol.anthropic.tools import MAX_TOOLS, Toolbox, ToolChoice, ToolDefinition
from octavo.server.protocol.anthropic.turns import Effort, TextBlocks, Turn, template_messages
from octavo.server.protocol.fields import GenerationBody
from octavo.server.protocol.refusals import Refusal, refuse_extras, unsupported
from octavo.server.protocol.replies import Json, ReplyEncoder
from octavo.server.protocol.structured import ResponseFormat, StructuredOutputs, content_rule
from octavo.server.protocol.tools import ChatFields, ReasoningEffort
from octavo.server.protocol.validation import RequestModel, required, validate
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.text.chat import Chat, Message

_REFUSED = {
    **dict.fromkeys(("thread", "resumption"), Refusal((), "Send the whole history as messages.")),
    "compaction": Refusal((), "Shorten the history in the client."),
    "parallel_tool_calls": Refusal((True,), "Use tool_choice.disable_parallel_tool_use."),
}


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = Field(None, ge=0)
    display: str = Field("summarized", description='"omitted" moves the reasoning into the signature.')


class OutputConfig(RequestModel):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class ContextEdit(RequestModel):
    type: str
    keep: Any = None

    @property
    def changes_nothing(self) -> bool:
        return self.type.startswith("clear_thinking_") and self.keep in ("all", {"type": "all"})


class ContextManagement(RequestModel):
    edits: list[ContextEdit] = []


class CountTokensBody(GenerationBody):
    """What makes a prompt. A body that could be answered can be counted too."""

    messages: list[Turn] = Field(min_length=1)
    system: TextBlocks = []
    tools: list[ToolDefinition] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = Field(None, description="The older name of output_config.format.")
    stop_sequences: list[str] = []
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _refuse_what_has_no_meaning_here(self) -> Self:
        refuse_extras(self, _REFUSED)
        if not all(edit.changes_nothing for edit in self.context_management.edits):
            raise unsupported("context_management", "Shorten the history in the client.")
        return self

    @property
    def hosted_tools(self) -> list[str]:
        """The types of the tools that are left out."""
        return [tool.type for tool in self.tools if tool.is_hosted]

    @property
    def has_images(self) -> bool:
        return any(block.has_images for turn in self.messages for block in turn.content or ())

    def to_chat(self) -> Chat:
        toolbox = Toolbox(self.tools, self.tool_choice)
        messages = template_messages(self.system, self.messages, toolbox)
        if messages[-1:] == [{"role": "assistant", "content": ""}]:  # it has nothing to continue
            messages.pop()
        if not messages:
            raise RequestError("messages has no content.", "messages")
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return toolbox.offer(replace(self._with_reasoning(messages), continues=continues))

    def count(self, request_builder: RequestBuilder) -> Json:
        return {"input_tokens": len(request_builder.chat_tokens(self.to_chat()))}

    def _with_reasoning(self, messages: list[Message]) -> Chat:
        """Makes the chat that OpenAI's fields for the same reasoning would make."""
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        efforts = [config.effort for config in configs if config and config.effort]
        effort: ReasoningEffort | None = efforts[-1] if efforts else None
        budget = None
        variables = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
            if self.thinking.type == "disabled":
                effort = "none"
            elif self.thinking.type == "enabled":
                budget = required(self.thinking.budget_tokens, "thinking.budget_tokens")
            elif self.thinking.type == "between_tools" and not _awaits_answer_to_results(messages):
                budget = 0  # the template's switch could change the start of the prompt, which is cached
        fields = {
            "chat_template_kwargs": variables | self.chat_template_kwargs,
            "thinking_token_budget": budget,
        }
        return validate(ChatFields, fields).build_chat(messages, effort)


class MessagesBody(CountTokensBody):
    """Asks for the assistant's next message."""

    max_tokens: Integer = Field(ge=0, description="0 only puts the prompt in the prefix cache.")
    n: Integer = Field(1, ge=1, le=1)
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def to_request(self, request_builder: RequestBuilder) -> Request:
        chat = self.to_chat()
        params = self.to_sampling_params(max_tokens=self.max_tokens)
        params = params.model_copy(update={"stop": [*params.stop, *self.stop_sequences]})
        try:
            return request_builder.chat(chat, params, content=self._content_rule())
        except RequestError as error:
            if error.code == "context_length_exceeded":
                raise _too_long(chat, request_builder, has_reply=self.max_tokens > 0) from None
            raise

    def reply_encoder(self, request: Request, model_name: str, tokenizer: Tokenizer) -> ReplyEncoder:
        omits_thinking = self.thinking is not None and self.thinking.display == "omitted"
        return MessageEncoder(model_name, len(request.prompts[0]), omits_thinking=omits_thinking)

    def _content_rule(self) -> Rule | None:
        if self.output_format is None:
            return content_rule("output_config.format", self.output_config.format, self.structured_outputs)
        if self.output_config.format not in (None, self.output_format):
            raise RequestError("Give output_config.format or output_format, not both.", "output_format")
        return content_rule("output_format", self.output_format, self.structured_outputs)


def _awaits_answer_to_results(messages: list[Message]) -> bool:
    replies = [message for message in messages if message["role"] == "assistant"]
    return bool(replies) and "tool_calls" in replies[-1]


def _too_long(chat: Chat, request_builder: RequestBuilder, *, has_reply: bool) -> RequestError:
    """Says that a prompt does not fit, in Anthropic's words. Agents match those, and then compact."""
    most = request_builder.context - has_reply
    fault = f"prompt is too long: far more than the maximum of {most} tokens"
    with suppress(RequestError):  # it may be too long even to count
        fault = f"prompt is too long: {len(request_builder.chat_tokens(chat))} tokens > {most} maximum"
    return RequestError(fault, "messages", "context_length_exceeded")
