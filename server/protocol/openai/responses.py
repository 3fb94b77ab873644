"""A request to /v1/responses, and the chat that it amounts to."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from octavo.server.api.replies import Json
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.protocol.logprobs import MOST_ALTERNATIVES
from octavo.server.protocol.messages import ChatMessage, Content, FunctionCall, ToolCall
from octavo.server.protocol.refusals import GenerationBody
from octavo.server.protocol.structured import ResponseFormat, StructuredOutputs, content_rule
from octavo.server.protocol.tools import ChatFields, Effort
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.text.chat import Chat
from octavo.server.text.template import Message


class Item(RequestModel):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: Content | None = None

    def message(self, param: str) -> Message:
        if self.type == "message":
            message = ChatMessage(role=required(self.role, f"{param}.role"), content=self.content)
        elif self.type == "reasoning":
            message = ChatMessage(role="assistant", reasoning_content=self.content)
        elif self.type == "function_call":
            function = FunctionCall(name=required(self.name, f"{param}.name"), arguments=self.arguments)
            call = ToolCall(id=required(self.call_id, f"{param}.call_id"), function=function)
            message = ChatMessage(role="assistant", tool_calls=[call])
        else:
            call_id, output = (
                required(self.call_id, f"{param}.call_id"),
                required(self.output, f"{param}.output"),
            )
            message = ChatMessage(role="tool", tool_call_id=call_id, content=output)
        return message.for_template(param)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextOptions(RequestModel):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(RequestModel):
    effort: Effort | None = None


class ResponsesBody(GenerationBody, ChatFields):
    input: Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])] = []
    instructions: str | None = None
    n: Literal[1] = 1
    max_output_tokens: Integer | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = []
    top_logprobs: Integer = Field(0, ge=0, le=MOST_ALTERNATIVES)
    metadata: dict[str, str] = {}

    def to_chat(self) -> Chat:
        return self.chat(self._messages(), self.reasoning.effort)

    def request(self, request_builder: RequestBuilder) -> Request:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        try:
            return request_builder.chat(
                self.to_chat(),
                self.params(max_tokens=self.max_output_tokens or self.max_tokens),
                content=content_rule("text.format", self.text.format, self.structured_outputs),
                logprobs=self.top_logprobs if scored else None,
            )
        except RequestError as error:
            error.param = "input" if error.param == "messages" else error.param
            raise

    def settings(self, request: Request) -> Json:
        """The part of a response that repeats its request."""
        chat, choice = self.chat([]), self.tool_choice
        named = [{"type": "function", "name": name} for name in chat.allowed_tools or ()]
        allowed = (
            {"type": "allowed_tools", "mode": chat.tool_choice, "tools": named} if named else chat.tool_choice
        )
        return {
            "instructions": self.instructions,
            "max_output_tokens": request.params.max_tokens,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "tools": [{"type": "function", **vars(tool)} for tool in chat.tools],
            "tool_choice": named[0] if choice.type == "function" else allowed,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.model_dump(by_alias=True, exclude_none=True)},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "metadata": self.metadata,
        }

    def _messages(self) -> list[Message]:
        """The reasoning, the text and the calls of one turn are separate items, but one message."""
        messages: list[Message] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        for number, item in enumerate(self.input):
            message, last = item.message(f"input[{number}]"), messages[-1] if messages else {}
            same_role = message["role"] == last.get("role")
            if same_role and item.type == "function_call":
                last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            elif same_role and message["role"] == "assistant" and not last["content"]:
                last |= message
            else:
                messages.append(message)
        return required(messages or None, "input")
