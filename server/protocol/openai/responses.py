"""The body of /v1/responses, and the chat that it amounts to. `response_events.py` has the reply."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from octavo.model.tokenizer import Tokenizer
from octavo.server.decoding.sampling.params import Integer
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.protocol.fields import GenerationBody
from octavo.server.protocol.logprobs import MAX_TOP_LOGPROBS
from octavo.server.protocol.openai.calls import CallTranslator
from octavo.server.protocol.openai.response_events import ResponsesEncoder
from octavo.server.protocol.openai.response_history import History, Recorder
from octavo.server.protocol.openai.response_items import Item, template_turns
from octavo.server.protocol.openai.response_store import ResponseStore, StoredItem
from octavo.server.protocol.replies import Json, ReplyEncoder
from octavo.server.protocol.structured import ResponseFormat, StructuredOutputs, content_rule
from octavo.server.protocol.toolbox import OfferedTool, Toolbox
from octavo.server.protocol.tools import ChatFields, ReasoningEffort, ToolSpec
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.runtime.request_builder import RequestBuilder
from octavo.server.text.chat import Chat, Message


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextOptions(RequestModel):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = Field("medium", description="A hint, which is ignored.")


class ReasoningOptions(RequestModel):
    effort: ReasoningEffort | None = None


class ResponsesBody(GenerationBody, ChatFields):
    input: Annotated[list[Item], BeforeValidator(_as_items, json_schema_input_type=str | list[Item])] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    n: Literal[1] = 1
    max_output_tokens: Integer | None = Field(None, ge=1)
    text: TextOptions = TextOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = []
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, str] = {}

    _history: History
    _toolbox: Toolbox | None = None
    _stored_inputs: list[StoredItem] | None = None

    def look_up(self, store: ResponseStore, owner: bytes) -> History:
        """Finds what the body refers to. The other methods need this history, and need it to be read."""
        self._history = History(store, owner, self.previous_response_id, self.input)
        return self._history

    @property
    def has_images(self) -> bool:
        return any(item.has_images for _, item in self._items())

    def tool_specs(self) -> Iterator[tuple[str, ToolSpec]]:
        yield from super().tool_specs()
        for param, item in self._items():
            yield from item.tool_specs(param)

    def toolbox(self) -> Toolbox:
        """Gathers the tools only once, since that reads every item and is asked for on the event loop too."""
        if self._toolbox is None:
            self._toolbox = self._gathered_tools()
        return self._toolbox

    def _gathered_tools(self) -> Toolbox:
        """Adds the tools that items bring, which replace any earlier ones of their names.

        Those that come in mid-conversation are not listed with the others, since that would change the start
        of the prompt. Their item describes them in its place.
        """
        own = Toolbox(tool for param, spec in super().tool_specs() for tool in spec.offered(param))
        tools = {(tool.namespace, tool.name): tool for tool in own}
        has_begun = False
        for param, item in self._items():
            has_begun |= item.role not in ("system", "developer")
            is_listed = not (has_begun and tools)
            for tool in item.offered_tools(param):
                key = (tool.namespace, tool.name)
                if (known := tools.get(key)) and known.function.parameters == tool.function.parameters:
                    continue
                listed = known.function.listed if known else is_listed
                tools[key] = replace(tool, function=replace(tool.function, listed=listed))
        return Toolbox(tools.values())

    def to_chat(self) -> Chat:
        messages: list[Message] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        messages += template_turns(self._items(), self.toolbox())
        return self.build_chat(required(messages or None, "input"), self.reasoning.effort)

    def to_request(self, request_builder: RequestBuilder) -> Request:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        try:
            request = request_builder.chat(
                self.to_chat(),
                self.to_sampling_params(max_tokens=self.max_output_tokens or self.max_tokens),
                content=content_rule("text.format", self.text.format, self.structured_outputs),
                logprobs=self.top_logprobs if wants_logprobs else None,
            )
        except RequestError as error:
            if error.param == "messages":
                error.param = "input"
            raise
        if self.store and self._history.store.is_enabled:  # here, because this is off the event loop
            self._stored_inputs = self._history.stored_inputs(keeps_images=bool(request.tiles))
        return request

    def reply_encoder(self, request: Request, model_name: str, tokenizer: Tokenizer) -> ReplyEncoder:
        toolbox = self.toolbox()
        return ResponsesEncoder(
            {"model": model_name, **self._echoed_fields(request, toolbox)},
            tokenizer,
            CallTranslator(toolbox),
            Recorder(self._history, self._stored_inputs),
            packs_reasoning="reasoning.encrypted_content" in self.include,
        )

    def _items(self) -> Iterator[tuple[str, Item]]:
        """Yields the whole conversation, with each item after the path that an error would name."""
        for item in self._history.earlier:
            yield "previous_response_id", item
        for number, item in enumerate(self._history.inputs):
            yield f"input[{number}]", item

    def _echoed_fields(self, request: Request, toolbox: Toolbox) -> Json:
        """Returns the fields of a response that repeat its request, with the model's defaults filled in."""
        mode, names = self.tool_choice.resolve(toolbox)
        named = [_reference(toolbox[name]) for name in names or ()]
        tool_choice: Json | str = mode
        if self.tool_choice.type != "allowed_tools":
            tool_choice = named[0]
        elif named:
            tool_choice = {"type": "allowed_tools", "mode": mode, "tools": named}
        text_format = self.text.format.model_dump(by_alias=True, exclude_none=True)
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "max_output_tokens": request.params.max_tokens,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "tools": [spec.in_responses_form() for spec in self.tools if not spec.is_hosted],
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": text_format},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "metadata": self.metadata,
        }


def _reference(tool: OfferedTool) -> Json:
    """Names a tool as a `tool_choice` does."""
    namespace = {"namespace": tool.namespace} if tool.namespace else {}
    return {"type": "custom" if tool.kind == "custom" else "function", "name": tool.name, **namespace}
