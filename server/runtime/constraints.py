"""Gives a request the grammar that holds its replies to their tools and structured output."""

import threading
from collections.abc import Mapping
from dataclasses import replace

from octavo.model.loader import Model
from octavo.server.decoding.grammar.limits import Limits
from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.decoding.grammar.messages import Definition, Rule
from octavo.server.decoding.grammar.rules import json_rule
from octavo.server.decoding.grammar.workers import GrammarWorkers
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.json_schema.reading import read_arguments
from octavo.server.runtime.schema_rules import arguments_rule, content_rule
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import Chat, Tool
from octavo.server.text.reply_formats.grammar import reply_grammars
from octavo.server.text.reply_formats.parameters import ArgumentTypes, argument_types
from octavo.server.text.reply_formats.reply_form import ReplyForm, Start
from octavo.server.text.reply_formats.reply_format import ReplyFormat, ToolSyntax

_MOST_REMEMBERED_TOOLS = 512
_LONGEST_REMEMBERED = 30_000  # characters of a tool's schema and grammars


class GrammarBuilder:
    """Makes requests' grammars, and owns the processes that run them."""

    def __init__(self, model: Model, markers: Mapping[str, int], limits: EngineSettings) -> None:
        """`markers` are the control tokens of the model's reply format, by their spellings."""
        self._tokenizer = model.tokenizer
        self._markers = markers
        self._limits = limits
        worker_limits = Limits(limits.max_grammar_seconds, limits.max_grammar_mb)
        self._grammar_workers = GrammarWorkers(model.tokenizer, markers, worker_limits)
        self._lock = threading.Lock()
        self._tool_rules: dict[tuple[object, ...], Rule] = {}  # oldest first

    def constrain(self, request: Request, content: Rule | None, tools: list[Tool]) -> Request:
        """Returns the request with a grammar, not yet compiled, if its form needs one."""
        if not request.form.constrained:
            return request
        for name in ("min_tokens", "ignore_eos", "stop_token_ids"):
            if getattr(request.params, name):
                message = (
                    f"{name} cannot be used with tools or structured output, whose grammar ends the reply."
                )
                raise RequestError(message, name)
        if not self._tokenizer.end_tokens:
            raise RequestError("This model has no end token, so its output cannot be constrained.")
        rules = {
            f"tool_{n}": self._tool_rule(tool, request.form.format.tools) for n, tool in enumerate(tools)
        }
        if content:
            rules["content"] = content_rule(self._checked(content))
        definition = Definition(reply_grammars(request.form, self._markers), rules)
        grammar = Grammar(definition, self._grammar_workers)
        return replace(request, grammar=grammar, visible_tokens=frozenset(self._markers.values()))

    def close(self) -> None:
        self._grammar_workers.close()

    def _tool_rule(self, tool: Tool, syntax: ToolSyntax) -> Rule:
        """Writes a tool's rule, or recalls it, since an agent sends the same tools at every turn."""
        schema = repr(tool.parameters)
        key = (tool.name, schema, tool.strict, syntax.members)
        if rule := self._tool_rules.get(key):
            return rule
        unwritten = json_rule(_param(tool), tool.parameters or {}, strict=tool.strict)
        rule = arguments_rule(self._checked(unwritten), syntax.members)
        if len(schema) + len(rule.lark) + len(rule.fallback) <= _LONGEST_REMEMBERED:
            with self._lock:
                self._tool_rules[key] = rule
                if len(self._tool_rules) > _MOST_REMEMBERED_TOOLS:
                    del self._tool_rules[next(iter(self._tool_rules))]
        return rule

    def _checked(self, rule: Rule) -> Rule:
        if rule.characters > self._limits.max_schema_chars:
            fault = f"{rule.param} may have at most {self._limits.max_schema_chars:,} characters."
            raise RequestError(fault, rule.param, hint="The server's --max-schema-chars sets that.")
        return rule


def reply_form(
    chat: Chat, tools: list[Tool], reply_format: ReplyFormat, start: Start, *, structured: bool
) -> ReplyForm:
    """Says what the reply to a chat may hold. `tools` are those that `allowed_tools` lists."""
    if chat.continues and structured:
        fault = "A message cannot be continued as structured output, whose grammar starts from nothing."
        raise RequestError(fault, "messages", hint="Leave out the last message or the schema.")
    types: dict[str, ArgumentTypes] = {tool.name: {} for tool in tools}
    for tool in tools if reply_format.tools.members else ():  # JSON shows its types
        types[tool.name] = argument_types(read_arguments(tool.parameters, strict=tool.strict).value)
    return ReplyForm(reply_format, start, structured, types, chat.tool_choice, chat.parallel)


def _param(tool: Tool) -> str:
    return f"tools[{tool.name}].parameters"


def allowed_tools(chat: Chat) -> list[Tool]:
    """Lists the tools that the reply's grammar and parser must know of."""
    names = [tool.name for tool in chat.tools]
    if len(set(names)) < len(names):
        raise RequestError(f"Two tools are named {max(names, key=names.count)}. Rename one.", "tools")
    for name in chat.allowed_tools or ():
        if name not in names:
            raise RequestError(f"tool_choice names {name!r:.100}, which is not in tools.", "tool_choice")
    tools = [tool for tool in chat.tools if chat.allowed_tools is None or tool.name in chat.allowed_tools]
    if chat.tool_choice == "required" and not tools:
        raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    # With `none`, a model is not shown the tools. It needs holding back only if it has seen calls.
    return tools if chat.tool_choice != "none" or chat.has_calls else []
