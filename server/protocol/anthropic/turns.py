"""Anthropic's turns and content blocks, and their conversion to the messages that chat templates expect."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from octavo.server.errors import RequestError
from octavo.server.protocol.anthropic.signatures import reasoning_in
from octavo.server.protocol.anthropic.tools import Toolbox, ToolDefinition
from octavo.server.protocol.content import base64_url
from octavo.server.protocol.refusals import unsupported
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import ImagePart, Message, Part, content_of, left_out_note

Effort = Literal["low", "medium", "high", "xhigh", "max"]

# Claude Code starts its system prompt with this line, which varies and so would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\A\s*x-anthropic-billing-header:.*\n?")


def _as_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("must be a string or a list of content blocks")
    return content


def _as_source(source: Any) -> Any:
    """Expands the source of a search result, which is only an address."""
    return {"type": "url", "url": source} if isinstance(source, str) else source


_STRING_OR_BLOCKS = BeforeValidator(_as_blocks, json_schema_input_type=str | list[dict[str, Any]])


class TextBlock(RequestModel):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[list[TextBlock], _STRING_OR_BLOCKS]


class Source(RequestModel):
    type: str
    data: str | None = None
    url: str = ""
    content: Annotated[list["Block"], _STRING_OR_BLOCKS] = []


class Citations(RequestModel):
    enabled: bool = False


class ToolReference(RequestModel):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: ToolDefinition | None = None


class Block(RequestModel):
    """A content block of any type. Each type needs only some of the fields."""

    type: Literal[
        "text",
        "image",
        "document",
        "search_result",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
        "tool_addition",
        "tool_removal",
    ]
    text: str | None = None
    # Documents and search results.
    source: Annotated[Source, BeforeValidator(_as_source)] | None = None
    title: str = ""
    context: str = ""
    citations: Citations | list[Any] = Field([], union_mode="left_to_right")  # a text block has a list
    # Reasoning.
    thinking: str = ""
    signature: str = ""
    # Calls and their results.
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = {}
    tool_use_id: str | None = None
    content: Annotated[list["Block"], _STRING_OR_BLOCKS] = []
    is_error: bool = False
    # Changes to the tools.
    tool_name: str | None = None
    tool: ToolReference | None = None

    @property
    def has_images(self) -> bool:
        inner = [*self.content, *(self.source.content if self.source else ())]
        return self.type == "image" or any(block.has_images for block in inner)


class TurnConfig(RequestModel):
    effort: Effort | None = None


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], _STRING_OR_BLOCKS] | None = None
    # These two are for system messages.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig | None = None


_Located: TypeAlias = list[tuple[str, Block]]  # blocks, each with its path in the body


def template_messages(system: list[TextBlock], turns: list[Turn], toolbox: Toolbox) -> list[Message]:
    """Converts a conversation, and applies its changes of tools to the toolbox.

    Turns of one role in a row are one turn, as they are at Anthropic. System messages stay in their places.
    """
    messages = _system_message([block.text for block in system])
    for role, run in groupby(_shown_turns(turns), key=lambda shown: shown[0]):
        blocks = [located for _, turn_blocks in run for located in turn_blocks]
        if role == "system":
            messages += _system_message([_system_text(block, param, toolbox) for param, block in blocks])
        elif role == "user":
            messages += _user_messages(blocks, toolbox)
        else:
            messages.append(_assistant_message(blocks))
    return messages


def _shown_turns(turns: list[Turn]) -> Iterator[tuple[str, _Located]]:
    """Yields the role and the blocks of each turn that the model is to see."""
    last_user = max((number for number, turn in enumerate(turns) if turn.role == "user"), default=0)
    for number, turn in enumerate(turns):
        is_cleared = turn.clear_at == "next_user_message" and number < last_user
        if turn.role == "system" and (is_cleared or (turn.content is None and turn.output_config)):
            continue
        param = f"messages[{number}].content"
        yield turn.role, _located(required(turn.content, param), param)


def _located(blocks: list[Block], param: str) -> _Located:
    return [(f"{param}[{number}]", block) for number, block in enumerate(blocks)]


def _system_message(texts: list[str]) -> list[Message]:
    """Returns one message, or none if there is no text."""
    content = "\n".join(filter(None, (_BILLING_HEADER.sub("", text) for text in texts)))
    return [{"role": "system", "content": content}] if content else []


def _system_text(block: Block, param: str, toolbox: Toolbox) -> str:
    if block.type == "text":
        return required(block.text, f"{param}.text")
    if block.type not in ("tool_addition", "tool_removal"):
        raise _misplaced(block, param)
    param = f"{param}.tool"
    tool = required(block.tool, param)
    if block.type == "tool_addition" and tool.type == "tool_definition":
        return toolbox.add(required(tool.definition, f"{param}.definition"), f"{param}.definition")
    name = required(tool.name, f"{param}.name")
    return toolbox.load(name) if block.type == "tool_addition" else toolbox.withdraw(name)


def _user_messages(blocks: _Located, toolbox: Toolbox) -> list[Message]:
    """Makes a message of each result, and then one of the rest. Templates want results right after calls."""
    messages = [_result(block, param, toolbox) for param, block in blocks if block.type == "tool_result"]
    others = [(param, block) for param, block in blocks if block.type != "tool_result"]
    if others or not messages:
        parts = [part for param, block in others for part in _parts(block, param, in_result=False)]
        messages.append({"role": "user", "content": content_of(parts)})
    return messages


def _result(result: Block, param: str, toolbox: Toolbox) -> Message:
    parts: list[Part] = (
        ["The call failed."] if result.is_error else []
    )  # no template has a place for the flag
    for block_param, block in _located(result.content, f"{param}.content"):
        if block.type == "tool_reference":
            parts.append(toolbox.load(required(block.tool_name, f"{block_param}.tool_name")))
        else:
            parts += _parts(block, block_param, in_result=True)
    content = content_of(parts)
    if result.is_error and isinstance(content, str):
        content = content.rstrip()
    call_id = required(result.tool_use_id, f"{param}.tool_use_id")
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def _assistant_message(blocks: _Located) -> Message:
    texts = []
    thoughts = []
    calls = []
    for param, block in blocks:
        if block.type == "text":
            texts.append(required(block.text, f"{param}.text"))
        elif block.type == "thinking":
            thoughts.append(block.thinking or reasoning_in(block.signature))
        elif block.type == "tool_use":
            function = {"name": required(block.name, f"{param}.name"), "arguments": block.input}
            calls.append({"id": required(block.id, f"{param}.id"), "type": "function", "function": function})
        elif block.type != "redacted_thinking":  # which only Anthropic can read
            raise _misplaced(block, param)
    # Templates ask whether a key is there, so an empty one is left out.
    extras = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    message: Message = {"role": "assistant", "content": "\n".join(texts)}
    return message | {key: value for key, value in extras.items() if value}


def _parts(block: Block, param: str, *, in_result: bool) -> list[Part]:
    """Returns the texts and images of a block that the user or a tool gave."""
    if block.type == "text":
        return [required(block.text, f"{param}.text")]
    if block.type == "image":
        source = block.source or Source(type="url")
        url = source.url if source.data is None else base64_url(source.data)
        return [ImagePart(url, path=param, is_result=in_result)]
    if block.type not in ("document", "search_result"):
        raise _misplaced(block, param)
    if isinstance(block.citations, Citations) and block.citations.enabled:
        raise unsupported(f"{param}.citations", "Leave it out, and ask for quotations in the prompt.")
    source = required(block.source, f"{param}.source")
    parts: list[Part]
    if block.type == "search_result":
        parts = [source.url, *_inner_parts(block.content, f"{param}.content", in_result)]
    elif source.type == "content":
        parts = _inner_parts(source.content, f"{param}.source.content", in_result)
    elif source.type == "text":
        parts = [required(source.data, f"{param}.source.data")]
    else:
        parts = [_file_note(param, in_result)]
    return [part for part in (block.title, block.context, *parts) if part] or [""]


def _inner_parts(blocks: list[Block], param: str, in_result: bool) -> list[Part]:
    return [
        part for path, block in _located(blocks, param) for part in _parts(block, path, in_result=in_result)
    ]


def _file_note(param: str, in_result: bool) -> str:
    """Refuses a file such as a PDF, or returns a note in its place if a tool gave it.

    An agent sends a result again with every later turn, so refusing one would end its session.
    """
    if in_result:
        return left_out_note("file")
    fault = f"{param}: a document may have only text, so the model cannot be shown this file."
    raise RequestError(fault, param, hint="Leave it out, or send its text.")


def _misplaced(block: Block, param: str) -> RequestError:
    places = {
        "tool_result": "a user message",
        "tool_reference": "a tool_result",
        **dict.fromkeys(("thinking", "redacted_thinking", "tool_use"), "an assistant message"),
        **dict.fromkeys(("tool_addition", "tool_removal"), "a system message"),
    }
    place = places.get(block.type, "a user message or a tool_result")
    return RequestError(f"{param}: a block of type {block.type} belongs directly in {place}.", param)
