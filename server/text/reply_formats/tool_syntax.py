"""The tool-call formats: Hermes, Llama 3 and Mistral. The grammar and the parser both follow this table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolSyntax:
    """The fixed text around a model's tool calls, whose arguments are a JSON object. Calls are written as:

    opening NAME before_arguments ARGUMENTS (separator NAME before_arguments ARGUMENTS)* closing
    """

    openings: tuple[str, ...]  # the accepted spellings, of which the first is the chat template's own
    before_arguments: str
    separator: str
    closing: str
    triggers: tuple[str, ...]  # prefixes of the openings: a model that has written one is making a call
    may_follow_text: bool = True  # whether calls may follow some text, or must be the whole reply
    markers: tuple[str, ...] = ()  # the parts that a vocabulary may have as control tokens
    one_call_per_message: bool = False  # the chat templates refuse a message with several calls
    short_call_ids: bool = False  # the chat templates refuse a call's id unless it is nine letters or digits


HERMES = ToolSyntax(
    openings=('<tool_call>\n{"name": "', '<tool_call>{"name": "'),
    before_arguments='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    triggers=("<tool_call>",),
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA_3 = ToolSyntax(
    openings=tuple(
        tag + start
        for tag in ("", "<|python_tag|>")
        for start in (
            '{"name": "',
            '{"name":"',
            '{\n  "name": "',
            '{\n    "name": "',
            '{"type": "function", "name": "',
        )
    ),
    before_arguments='", "parameters": ',
    separator='}; {"name": "',
    closing="}",
    triggers=("<|python_tag|>",),
    may_follow_text=False,
    markers=("<|python_tag|>",),
    one_call_per_message=True,
)
MISTRAL_LIST = ToolSyntax(
    openings=('[TOOL_CALLS][{"name": "', '[TOOL_CALLS] [{"name": "'),
    before_arguments='", "arguments": ',
    separator='}, {"name": "',
    closing="}]",
    triggers=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]",),
    short_call_ids=True,
)
MISTRAL_ARGS = ToolSyntax(
    openings=("[TOOL_CALLS]",),
    before_arguments="[ARGS]",
    separator="[TOOL_CALLS]",
    closing="",
    triggers=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]", "[ARGS]"),
    short_call_ids=True,
)


def find_tool_syntax(prompt: str, tool_name: str) -> ToolSyntax | None:
    """Finds the syntax in which a rendered prompt calls the named tool, if it is one of those above."""
    for syntax in (HERMES, MISTRAL_LIST, MISTRAL_ARGS, LLAMA_3):
        for opening in syntax.openings:
            _, found, rest = prompt.rpartition(opening + tool_name)
            # Some of Mistral's templates put the call's id between its name and its arguments.
            if found and rest.startswith((syntax.before_arguments, "[CALL_ID]")):
                return syntax
    return None
