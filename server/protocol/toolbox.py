"""Shows a model every kind of tool as a plain function, which is all that chat templates know.

A tool in a namespace becomes the function `namespace__name`. A custom tool, which takes free text, becomes a
function with one string parameter. `openai/calls.py` turns the model's calls back into the client's terms.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from octavo.server.errors import RequestError
from octavo.server.text.chat import Message, Tool

ToolKind: TypeAlias = Literal["function", "custom", "tool_search"]

MAX_TOOLS = 512
FREE_TEXT_KEY = "input"
_DEFAULT_NAMESPACE = "functions"  # where OpenAI's models have the tools that name no namespace


@dataclass(frozen=True)
class OfferedTool:
    """A tool that the client can run."""

    kind: ToolKind
    namespace: str | None
    function: Tool  # under the client's name for it

    @property
    def name(self) -> str:
        return self.function.name


class Toolbox:
    """One request's tools, by the names under which the model calls them."""

    def __init__(self, tools: Iterable[OfferedTool]) -> None:
        self._tools: dict[str, OfferedTool] = {}
        self._names: dict[tuple[str | None, str], str] = {}  # the model's, by the client's namespace and name
        self._by_loose_name: dict[str, list[str]] = {}
        for tool in tools:
            if len(self._tools) == MAX_TOOLS:
                raise RequestError(
                    f"There may be at most {MAX_TOOLS} tools, with those in namespaces.", "tools"
                )
            if (tool.namespace, tool.name) in self._names:
                place = f" in the namespace {tool.namespace}" if tool.namespace else ""
                raise RequestError(f"Two tools{place} are named {tool.name}. Rename one.", "tools")
            name = stem = _joined(tool.namespace, tool.name)
            if name in self._tools:  # as for a function `a__b` beside a namespace `a` that has `b`
                candidates = (f"{stem}_{number}" for number in range(2, MAX_TOOLS + 2))
                name = next(each for each in candidates if each not in self._tools)
            self._tools[name] = tool
            self._names[tool.namespace, tool.name] = name
            if tool.namespace:
                for loose_name in (tool.name, f"{tool.namespace}.{tool.name}"):
                    self._by_loose_name.setdefault(loose_name, []).append(name)

    def __iter__(self) -> Iterator[OfferedTool]:
        return iter(self._tools.values())

    def __getitem__(self, name: str) -> OfferedTool:
        """Returns the tool that the model calls by this name."""
        return self._tools[name]

    def functions(self) -> list[Tool]:
        return [replace(tool.function, name=name) for name, tool in self._tools.items()]

    def function_for(self, tool: OfferedTool) -> Tool:
        """Returns a tool's function under the model's name for it, and says whether that is listed."""
        name = self._names[tool.namespace, tool.name]
        return replace(tool.function, name=name, listed=self._tools[name].function.listed)

    def chosen(self, namespace: str | None, name: str) -> list[str]:
        """Lists the model's names for the tools that a `tool_choice` could mean.

        It may leave the namespace out, or write `namespace.name`.
        """
        if (namespace, name) in self._names:
            return [self._names[namespace, name]]
        return [] if namespace else self._by_loose_name.get(name, [])

    def in_namespace(self, namespace: str) -> list[str]:
        return [name for name, tool in self._tools.items() if tool.namespace == namespace]

    def with_calls_renamed(self, message: Message) -> Message:
        """Gives a message's past calls the names that the model wrote, even if their tools have gone."""
        if "tool_calls" not in message:
            return message
        return message | {"tool_calls": [self._renamed(call) for call in message["tool_calls"]]}

    def _renamed(self, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        key = (function.pop("namespace", None), function["name"])
        return call | {"function": function | {"name": self._names.get(key) or _joined(*key)}}


def free_text_function(name: str, description: str | None, syntax: str | None, grammar: str) -> Tool:
    """Makes the function for a custom tool. `syntax` is that of its `grammar`, if it has one.

    The model is shown any grammar. Only a regex is enforced, as it can be a schema's pattern: the text stands
    inside the model's own tool syntax, often as an escaped JSON string, where Lark's rules do not apply.
    """
    text = {"type": "string", "description": "The tool's whole input, as free text."}
    paragraphs = [description] if description else []
    if syntax == "regex":
        text["pattern"] = f"^(?:{grammar})$"
    if syntax:
        kind = "regular expression" if syntax == "regex" else "Lark grammar"
        paragraphs.append(f"The value of `{FREE_TEXT_KEY}` must match this {kind}:\n{grammar}")
    parameters = {
        "type": "object",
        "properties": {FREE_TEXT_KEY: text},
        "required": [FREE_TEXT_KEY],
        "additionalProperties": False,
    }
    return Tool(name, "\n\n".join(paragraphs), parameters)


def _joined(namespace: str | None, name: str) -> str:
    """Joins with underscores, which every tool syntax allows in a name."""
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name
