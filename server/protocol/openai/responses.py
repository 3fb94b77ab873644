"""The body of /v1/responses, and the chat that it amounts to. `response_events.py` has the reply."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.protocol.fields import GenerationBody
from octavo.server.protocol.logprobs import MAX_TOP_LOGPROBS
from octavo.server.protocol.messages import ChatMessage, Content, FunctionCall, ToolCall
from octavo.server.protocol.openai.response_events import ResponsesEncoder
from octavo.server.protocol.replies import Json, ReplyEncoder
from octavo.server.protocol.structured import ResponseFormat, StructuredOutputs, content_rule
from octavo.server.protocol.tools import ChatFields, ReasoningEffort
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.text.chat import Chat, Message


class Item(RequestModel):
    """One input item. Which fields it needs depends on its type."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: Content | None = None

    def for_template(self, param: str) -> Message:
        if self.type == "message":
            message = ChatMessage(role=required(self.role, f"{param}.role"), content=self.content)
        elif self.type == "reasoning":
            message = ChatMessage(role="assistant", reasoning_content=self.content)
        elif self.type == "function_call":
            function = FunctionCall(name=required(self.name, f"{param}.name"), arguments=self.arguments)
            call = ToolCall(id=required(self.call_id, f"{param}.call_id"), function=function)
            message = ChatMessage(role="assistant", tool_calls=[call])
        else:
            call_id = required(self.call_id, f"{param}.call_id")
            output = required(self.output, f"{param}.output")
            message = ChatMessage(role="tool", tool_call_id=call_id, content=output)
        return message.for_template(param)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextOptions(RequestModel):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(RequestModel):
    effort: ReasoningEffort | None = None


class ResponsesBody(GenerationBody, ChatFields):
    input: Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])] = []
    instructions: str | None = None
    n: Literal[1] = 1
    max_output_tokens: Integer | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = []
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, str] = {}

    def to_chat(self) -> Chat:
        return self.build_chat(self._messages(), self.reasoning.effort)

    def to_request(self, request_builder: RequestBuilder) -> Request:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        try:
            return request_builder.chat(
                self.to_chat(),
                self.to_sampling_params(max_tokens=self.max_output_tokens or self.max_tokens),
                content=content_rule("text.format", self.text.format, self.structured_outputs),
                logprobs=self.top_logprobs if wants_logprobs else None,
            )
        except RequestError as error:
            if error.param == "messages":
                error.param = "input"
            raise

    def reply_encoder(self, request: Request, model_name: str, tokenizer: Tokenizer) -> ReplyEncoder:
        return ResponsesEncoder(model_name, self._echoed_fields(request), tokenizer)

    def _echoed_fields(self, request: Request) -> Json:
        """Returns the fields of a response that repeat its request, with the model's defaults filled in."""
        chat = self.build_chat([])
        named = [{"type": "function", "name": name} for name in chat.allowed_tools or ()]
        tool_choice: Json | str = chat.tool_choice
        if self.tool_choice.type == "function":
            tool_choice = named[0]
        elif named:
            tool_choice = {"type": "allowed_tools", "mode": chat.tool_choice, "tools": named}
        return {
            "instructions": self.instructions,
            "max_output_tokens": request.params.max_tokens,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "tools": [{"type": "function", **vars(tool)} for tool in chat.tools],
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.model_dump(by_alias=True, exclude_none=True)},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "metadata": self.metadata,
        }

    def _messages(self) -> list[Message]:
        """Converts the items to messages. One turn's reasoning, text and calls merge into one message."""
        messages: list[Message] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for number, item in enumerate(self.input):
            message = item.for_template(f"input[{number}]")
            last = messages[-1] if messages else {}
            same_role = message["role"] == last.get("role")
            if same_role and item.type == "function_call":
                last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            elif same_role and message["role"] == "assistant" and not last["content"]:
                last |= message
            else:
                messages.append(message)
        return required(messages or None, "input")
