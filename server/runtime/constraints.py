"""Gives a request the grammar that holds its replies to their tools and structured output."""

from collections.abc import Mapping
from dataclasses import replace

from octavo.model.loader import Model
from octavo.server.decoding.grammar.limits import Limits
from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.decoding.grammar.messages import Definition, Rule
from octavo.server.decoding.grammar.rules import arguments_rule
from octavo.server.decoding.grammar.workers import GrammarWorkers
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import Chat, Tool


class GrammarBuilder:
    """Makes requests' grammars, and owns the processes that run them."""

    def __init__(self, model: Model, markers: Mapping[str, int], limits: EngineSettings) -> None:
        """`markers` are the control tokens of the model's reply format, by their spellings."""
        self._tokenizer = model.tokenizer
        self._markers = markers
        self._limits = limits
        worker_limits = Limits(limits.max_grammar_seconds, limits.max_grammar_mb)
        self._grammar_workers = GrammarWorkers(model.tokenizer, markers, worker_limits)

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
            f"tool_{n}": arguments_rule(
                f"tools[{tool.name}].parameters", tool.parameters, lenient=not tool.strict
            )
            for n, tool in enumerate(tools)
        }
        rules |= {"content": content} if content else {}
        for rule in rules.values():
            if rule.characters > self._limits.max_schema_chars:
                fault = f"{rule.param} may have at most {self._limits.max_schema_chars:,} characters."
                raise RequestError(fault, rule.param, hint="The server's --max-schema-chars sets that.")
        grammar = Grammar(Definition(request.form.grammars(), rules), self._grammar_workers)
        return replace(request, grammar=grammar, visible_tokens=frozenset(self._markers.values()))

    def close(self) -> None:
        self._grammar_workers.close()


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
