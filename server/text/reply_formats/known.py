"""The reply formats that `--reply-format` can name.

Detection prefers one of these to what it derives, since they also have the spellings that models write and
their templates do not. It needs them too for a template that lists tools but cannot write a call.
"""

from typing import NamedTuple

from octavo.server.text.reply_formats.literals import Notation
from octavo.server.text.reply_formats.patterns import KEY, NUMBER, SPACE, WORD
from octavo.server.text.reply_formats.reply_format import Block, Member, MemberSyntax, ReplyFormat, ToolSyntax


class KnownFormat(NamedTuple):
    format: ReplyFormat
    signs: tuple[str, ...] = ()  # a template or a vocabulary that has any of these uses the format


HERMES = ToolSyntax(
    openings=('<tool_call>\n{"name": "', '<tool_call>{"name": "'),
    before_arguments=('", "arguments": ',),
    separators=(
        '}\n</tool_call>\n<tool_call>\n{"name": "',
        f'}}{SPACE}</tool_call>{SPACE}<tool_call>{SPACE}{{"name": "',
    ),
    closings=("}\n</tool_call>", "}</tool_call>"),
    trigger="<tool_call>",
)
_LLAMA_3_STARTS = (
    '{"name": "',
    '{"name":"',
    '{\n  "name": "',
    '{\n    "name": "',
    '{"type": "function", "name": "',
)
_LLAMA_3 = ToolSyntax(
    openings=tuple(tag + start for tag in ("", "<|python_tag|>") for start in _LLAMA_3_STARTS),
    before_arguments=('", "parameters": ',),
    separators=('}; {"name": "',),
    closings=("}",),
    trigger="<|python_tag|>",
    may_follow_text=False,
)
_MISTRAL_LIST = ToolSyntax(
    openings=('[TOOL_CALLS][{"name": "', '[TOOL_CALLS] [{"name": "'),
    before_arguments=('", "arguments": ',),
    separators=('}, {"name": "', f', "id": "{WORD}"}}, {{"name": "'),
    closings=("}]", f', "id": "{WORD}"}}]'),
    trigger="[TOOL_CALLS]",
)
_MISTRAL = ToolSyntax(
    openings=("[TOOL_CALLS]",),
    before_arguments=("[ARGS]", f"[CALL_ID]{WORD}[ARGS]"),
    separators=("[TOOL_CALLS]",),
    closings=("",),
    trigger="[TOOL_CALLS]",
)
_GRANITE = ToolSyntax(
    openings=('<|tool_call|>[{"name": "', '<|tool_call|> [{"name": "'),
    before_arguments=('", "arguments": ',),
    separators=('}, {"name": "',),
    closings=("}]",),
    trigger="<|tool_call|>",
)
_KIMI_K2 = ToolSyntax(
    openings=("<|tool_calls_section_begin|><|tool_call_begin|>functions.",),
    before_arguments=(f":{NUMBER}<|tool_call_argument_begin|>",),
    separators=("<|tool_call_end|><|tool_call_begin|>functions.",),
    closings=("<|tool_call_end|><|tool_calls_section_end|>",),
    trigger="<|tool_calls_section_begin|>",
)
_PARAMETER = Member(f"<parameter={KEY}>\n", "\n</parameter>\n")
_QWEN3_CODER = ToolSyntax(
    openings=("<tool_call>\n<function=",),
    before_arguments=(">\n",),
    separators=("\n<tool_call>\n<function=", f"{SPACE}<tool_call>\n<function="),
    closings=("",),
    members=MemberSyntax(_PARAMETER, "", "</function>\n</tool_call>", bare_string=_PARAMETER),
    trigger="<tool_call>",
)
_ARG_VALUE = Member(f"<arg_key>{KEY}</arg_key><arg_value>", "</arg_value>")
_GLM = ToolSyntax(
    openings=("<tool_call>",),
    before_arguments=("",),
    separators=(f"{SPACE}<tool_call>",),
    closings=("",),
    members=MemberSyntax(_ARG_VALUE, "", "</tool_call>", bare_string=_ARG_VALUE),
    trigger="<tool_call>",
)
_LFM2 = ToolSyntax(
    openings=("<|tool_call_start|>[",),
    before_arguments=("(",),
    separators=(", ", ","),
    closings=("]<|tool_call_end|>",),
    members=MemberSyntax(Member(f"{KEY}="), ", ", ")"),
    trigger="<|tool_call_start|>",
)
_GEMMA_4 = ToolSyntax(
    openings=("<|tool_call>call:",),
    before_arguments=("{",),
    separators=(f"{SPACE}<|tool_call>call:",),
    closings=("",),
    members=MemberSyntax(Member(f"{KEY}:"), ",", "}<tool_call|>", notation=Notation(('<|"|>', '<|"|>'))),
    trigger="<|tool_call>",
)

_NEXT_MESSAGE = "<|end|><|start|>assistant"
_JSON_TYPES = (" json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json", " code", "")
_HARMONY = ReplyFormat(
    ToolSyntax(
        # The recipient stands before the channel or after it.
        openings=(
            " to=functions.",
            "<|channel|>commentary to=functions.",
            "<|channel|>analysis to=functions.",
        ),
        before_arguments=tuple(
            f"{channel}{kind}<|message|>" for channel in ("<|channel|>commentary", "") for kind in _JSON_TYPES
        ),
        separators=(f"{_NEXT_MESSAGE} to=functions.", f"{_NEXT_MESSAGE}<|channel|>commentary to=functions."),
        closings=("",),
    ),
    reasoning=Block(("<|channel|>analysis<|message|>",), _NEXT_MESSAGE),
    content=Block(
        ("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"), "<|end|>"
    ),
    preamble=Block(("<|channel|>commentary<|message|>",), _NEXT_MESSAGE),
    efforts=("low", "medium", "high"),
)
_MISTRAL_THINK = Block(("[THINK]",), "[/THINK]")

KNOWN_FORMATS = {
    "granite": KnownFormat(ReplyFormat(_GRANITE), ("<|tool_call|>",)),
    "lfm2": KnownFormat(
        ReplyFormat(_LFM2), ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: [")
    ),
    "kimi-k2": KnownFormat(ReplyFormat(_KIMI_K2), ("<|tool_calls_section_begin|>",)),
    "qwen3-coder": KnownFormat(ReplyFormat(_QWEN3_CODER), ("<parameter=",)),
    "glm": KnownFormat(ReplyFormat(_GLM), ("<arg_key>",)),
    "hermes": KnownFormat(ReplyFormat(HERMES), ("<tool_call>",)),
    "llama3": KnownFormat(ReplyFormat(_LLAMA_3)),
    "mistral": KnownFormat(ReplyFormat(_MISTRAL, _MISTRAL_THINK)),
    "mistral-list": KnownFormat(ReplyFormat(_MISTRAL_LIST)),
    "gemma4": KnownFormat(ReplyFormat(_GEMMA_4, Block(("<|channel>thought",), "<channel|>"))),
    "harmony": KnownFormat(_HARMONY),
}
