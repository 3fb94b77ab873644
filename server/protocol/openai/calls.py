"""Turns the model's function calls back into calls of the tools that the client offered."""

import re
from dataclasses import dataclass

from octavo.server.protocol.json_limits import from_json
from octavo.server.protocol.replies import Json
from octavo.server.protocol.toolbox import OfferedTool, Toolbox
from octavo.server.text.reply_formats.call_parser import ToolCallDelta

_BEFORE_TEXT = re.compile(r'[^:]*:\s*"')
_FIRST_HALF = "[dD][89abAB]"  # of a surrogate pair
_WHOLE_CHARACTERS = re.compile(rf'(?:[^"\\]+|\\[^u]|\\u{_FIRST_HALF}..\\u....|\\u(?!{_FIRST_HALF})....)*')


@dataclass(frozen=True)
class CallPiece:
    """What is new in one call. Only its first piece has an id."""

    tool: OfferedTool
    id: str | None
    text: str  # more of a custom tool's input, or of another tool's JSON arguments

    def for_chat(self) -> Json:
        """Writes the piece as an entry of a chat message's `tool_calls`."""
        kind, key = ("custom", "input") if self.tool.kind == "custom" else ("function", "arguments")
        if self.id is None:
            return {kind: {key: self.text}}
        namespace = {"namespace": self.tool.namespace} if self.tool.namespace else {}
        return {"id": self.id, "type": kind, kind: {"name": self.tool.name, **namespace, key: self.text}}


class CallTranslator:
    """Translates the calls of one request's choices, whole or as they stream."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._open_calls: dict[int, tuple[OfferedTool, _FreeText]] = {}  # the latest call of each choice

    def translate(self, choice: int, call: ToolCallDelta) -> CallPiece:
        if call.name is not None:
            self._open_calls[choice] = (self._toolbox[call.name], _FreeText())
        tool, free_text = self._open_calls[choice]
        text = free_text.read(call.arguments) if tool.kind == "custom" else call.arguments
        return CallPiece(tool, call.id, text)


class _FreeText:
    """Takes the string out of a JSON object that has one member, as the object streams."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def read(self, arguments: str) -> str:
        """Returns more of the string. An escape is held back until it is whole."""
        self._unread += arguments
        if not self._has_begun:
            if (before := _BEFORE_TEXT.match(self._unread)) is None:
                return ""
            self._has_begun = True
            self._unread = self._unread[before.end() :]
        escaped = _WHOLE_CHARACTERS.match(self._unread)
        assert escaped is not None  # it matches the empty string
        self._unread = self._unread[escaped.end() :]
        text: str = from_json(f'"{escaped[0]}"'.encode())
        return text
