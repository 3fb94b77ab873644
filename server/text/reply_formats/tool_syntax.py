"""How each family of models writes tool calls. The grammar and the parser both follow from this table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolSyntax:
    """Calls are: an opening, name, middle, arguments, then (between, name, middle, arguments)*, closing."""

    openings: tuple[str, ...]  # the first is the template's own
    middle: str
    between: str
    closing: str
    triggers: tuple[str, ...]  # starts of the openings: a model that has written one is making a call
    after_text: bool = True  # whether calls may follow some text, or must be the whole reply
    markers: tuple[str, ...] = ()  # the parts that a vocabulary may have as control tokens
    one_call_a_message: bool = False  # a limit of the templates
    short_ids: bool = False  # another: a call's id must be nine letters or digits


HERMES = ToolSyntax(
    openings=('<tool_call>\n{"name": "', '<tool_call>{"name": "'),
    middle='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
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
    middle='", "parameters": ',
    between='}; {"name": "',
    closing="}",
    triggers=("<|python_tag|>",),
    after_text=False,
    markers=("<|python_tag|>",),
    one_call_a_message=True,
)
MISTRAL_LIST = ToolSyntax(
    openings=('[TOOL_CALLS][{"name": "', '[TOOL_CALLS] [{"name": "'),
    middle='", "arguments": ',
    between='}, {"name": "',
    closing="}]",
    triggers=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS = ToolSyntax(
    openings=("[TOOL_CALLS]",),
    middle="[ARGS]",
    between="[TOOL_CALLS]",
    closing="",
    triggers=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]", "[ARGS]"),
    short_ids=True,
)


def syntax_of(rendered: str, name: str) -> ToolSyntax | None:
    """The syntax in which a template wrote a call to the tool of this name."""
    for syntax in (HERMES, MISTRAL_LIST, MISTRAL_ARGS, LLAMA_3):
        for opening in syntax.openings:
            # Some of Mistral's templates put the call's id between its name and its arguments.
            _, found, rest = rendered.rpartition(opening + name)
            if found and rest.startswith((syntax.middle, "[CALL_ID]")):
                return syntax
    return None
