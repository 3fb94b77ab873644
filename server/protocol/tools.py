"""The fields that offer tools, and the rest of what makes a chat besides its messages.

Chat nests a function under `function`, and /v1/responses has it beside the type. Both routes take both.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from octavo.server.decoding.sampling.params import Integer
from octavo.server.errors import RequestError
from octavo.server.protocol.toolbox import MAX_TOOLS, OfferedTool, Toolbox, free_text_function
from octavo.server.protocol.validation import RequestModel, required
from octavo.server.text.chat import Chat, Message, Tool

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_NAME = r"^[\w.:/-]{1,128}$"
# The tools that OpenAI runs itself, or whose use only its own models know. A type may end in a version.
_HOSTED_TYPE = re.compile(
    "(web_search|file_search|code_interpreter|image_generation|computer|mcp|shell|local_shell|apply_patch"
    "|tool_search|programmatic_tool_calling|clock|video_read)(_[a-z0-9_]{1,40})?"
)


def _known_type(kind: str) -> str:
    if kind not in ("function", "custom", "namespace") and not _HOSTED_TYPE.fullmatch(kind):
        raise ValueError(f"tools of type {kind!r:.40} are not supported; send function tools or custom tools")
    return kind


class Function(RequestModel):
    name: str | None = Field(None, pattern=_NAME)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class TextGrammar(RequestModel):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class TextFormat(TextGrammar):
    """What a custom tool's input must look like."""

    type: Literal["text", "grammar"] = "text"
    grammar: TextGrammar | None = None


class Custom(RequestModel):
    name: str | None = Field(None, pattern=_NAME)
    description: str | None = None
    format: TextFormat = TextFormat()

    def to_function(self, param: str) -> Tool:
        name = required(self.name, f"{param}.name")
        if self.format.type == "text":
            return free_text_function(name, self.description, None, "")
        grammar = self.format.grammar or self.format
        param += ".format.grammar" if self.format.grammar else ".format"
        syntax = required(grammar.syntax, f"{param}.syntax")
        definition = required(grammar.definition, f"{param}.definition")
        return free_text_function(name, self.description, syntax, definition)


class SingleTool(Function, Custom):
    """A function or a custom tool."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def to_tool(self, param: str) -> Tool:
        if self.type == "custom":
            return self.custom.to_function(f"{param}.custom") if self.custom else self.to_function(param)
        function = self.function or self
        name = required(function.name, f"{param}.function.name" if self.function else f"{param}.name")
        return Tool(name, function.description, function.parameters, function.strict)

    def in_responses_form(self) -> dict[str, Any]:
        """Writes the tool as a reply of /v1/responses repeats it."""
        if self.type == "function":
            function = self.function or self
            return {"type": "function", **function.model_dump(include=set(Function.model_fields))}
        custom = self.custom or self
        grammar = custom.format.grammar or custom.format
        text_format = {"type": custom.format.type}
        if custom.format.type == "grammar":
            text_format |= grammar.model_dump(include={"syntax", "definition"})
        return {
            "type": "custom",
            "name": custom.name,
            "description": custom.description,
            "format": text_format,
        }


class ToolSpec(SingleTool):
    """One tool, a namespace of tools, or a hosted tool."""

    type: Annotated[str, AfterValidator(_known_type)] = "function"  # type: ignore[assignment]
    tools: list[SingleTool] = Field([], max_length=MAX_TOOLS)

    @model_validator(mode="before")
    @classmethod
    def _drop_stray_fields(cls, spec: Any) -> Any:
        """A function has no use for the fields of other kinds, so whatever they hold is ignored."""
        if isinstance(spec, dict) and spec.get("type") in (None, "function"):
            return {key: value for key, value in spec.items() if key not in ("tools", "format", "custom")}
        return spec

    @property
    def is_hosted(self) -> bool:
        """Whether only OpenAI could offer it. A search for tools is the client's if it says so."""
        if self.type == "tool_search":
            return (self.model_extra or {}).get("execution") != "client"
        return self.type not in ("function", "custom", "namespace")

    def offered(self, param: str) -> Iterator[OfferedTool]:
        """Yields the tools that the model is to be shown."""
        if self.type == "namespace":
            namespace = required(self.name, f"{param}.name")
            for number, member in enumerate(self.tools):
                function = member.to_tool(f"{param}.tools[{number}]")
                if number == 0 and self.description:  # a template has no other place for it
                    about = f"About the {namespace} tools: {self.description}"
                    function = replace(
                        function, description=f"{function.description or ''}\n\n{about}".lstrip()
                    )
                yield OfferedTool(member.type, namespace, function)
        elif self.type in ("function", "custom"):
            yield OfferedTool("custom" if self.type == "custom" else "function", None, self.to_tool(param))
        elif not self.is_hosted:
            yield OfferedTool("tool_search", None, Tool("tool_search", self.description, self.parameters))

    def chosen(self, toolbox: Toolbox, param: str) -> list[str]:
        """Reads this as part of a `tool_choice`, and lists the model's names for the tools that it means."""
        if self.type == "tool_search":
            return toolbox.chosen(None, "tool_search")
        if self.is_hosted:
            return []
        namespace = None
        if self.type == "namespace":
            namespace = required(self.name, f"{param}.name")
            if not self.tools and (members := toolbox.in_namespace(namespace)):
                return members
        names = []
        for member in self.tools or [self]:
            named = member.function or member.custom or member
            is_flat_custom = member.type == "custom" and not member.custom
            name = required(named.name, f"{param}.name" if is_flat_custom else f"{param}.{member.type}.name")
            given = namespace or (named.model_extra or {}).get("namespace")
            found = toolbox.chosen(given if isinstance(given, str) else None, name)
            if not found:
                raise RequestError(f"tool_choice names {name!r:.100}, which is not in tools.", "tool_choice")
            if len(found) > 1:
                fault = f"tool_choice names {name!r:.100}, which several namespaces have."
                raise RequestError(fault, "tool_choice", hint="Give its namespace too.")
            names += found
        return names

    def in_responses_form(self) -> dict[str, Any]:
        if self.type == "namespace":
            members = [member.in_responses_form() for member in self.tools]
            return {
                "type": "namespace",
                "name": self.name,
                "description": self.description or "",
                "tools": members,
            }
        if self.type in ("function", "custom"):
            return super().in_responses_form()
        return self.model_dump(exclude_unset=True)


class Allowed(RequestModel):
    """Says whether the model may or must call a tool, and which tools it may choose from."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: list[ToolSpec] | None = None


def _known_choice(kind: str) -> str:
    if kind not in ("function", "custom", "allowed_tools") and not _HOSTED_TYPE.fullmatch(kind):
        raise ValueError("must be 'function', 'custom' or 'allowed_tools'")
    return kind


class ToolChoice(Allowed, Function):
    type: Annotated[str, AfterValidator(_known_choice)]
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: Allowed | None = None

    def resolve(self, toolbox: Toolbox) -> tuple[Literal["none", "auto", "required"], list[str] | None]:
        """Returns the mode, and the model's names for the tools that it may call, unless it may call any."""
        if self.type == "allowed_tools":
            allowed = self.allowed_tools or self
            if allowed.tools is None:
                return allowed.mode, None
            names: dict[str, None] = {}
            namespaces = set()  # that are allowed whole. Listing one again must not cost its size again.
            for number, spec in enumerate(allowed.tools):
                if spec.type != "namespace" or spec.tools or spec.name not in namespaces:
                    names |= dict.fromkeys(spec.chosen(toolbox, f"tool_choice.tools[{number}]"))
                if spec.type == "namespace" and not spec.tools:
                    namespaces.add(spec.name)
            return allowed.mode, list(names)
        namespace = (self.model_extra or {}).get("namespace")
        spec = ToolSpec.model_construct(
            type=self.type, name=self.name, namespace=namespace, function=self.function, custom=self.custom
        )
        if not (forced := spec.chosen(toolbox, "tool_choice")):
            fault = f"tool_choice forces the hosted tool {self.type}, which Octavo cannot offer."
            raise RequestError(fault, "tool_choice", hint="Offer a function that does its job.")
        return "required", forced


def _as_object(choice: Any) -> Any:
    """Expands a `tool_choice` that is a string into the object that means the same."""
    if isinstance(choice, dict):
        return choice
    if choice not in ("none", "auto", "required"):
        raise ValueError('must be "none", "auto", "required" or an object that names a function')
    return {"type": "allowed_tools", "mode": choice}


class ChatFields(RequestModel):
    """The tools and template variables of a chat, in every body that has a conversation."""

    tools: list[ToolSpec] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        ToolChoice,
        BeforeValidator(_as_object, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice),
    ] = ToolChoice(type="allowed_tools")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    thinking_token_budget: Integer | None = Field(None, ge=-1, description="-1 is no limit.")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _refuse_reserved_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in ("messages", "tools"):
            if variables.get(name) is not None:
                raise ValueError(f"{name} belongs at the top level of the body")
        return {name: value for name, value in variables.items() if value is not None}

    def tool_specs(self) -> Iterator[tuple[str, ToolSpec]]:
        """Yields every tool that the body offers, after its path in the body."""
        for number, spec in enumerate(self.tools):
            yield f"tools[{number}]", spec

    @property
    def hosted_tools(self) -> list[str]:
        """Lists the types of the tools that are left out."""
        return [spec.type for _, spec in self.tool_specs() if spec.is_hosted]

    def toolbox(self) -> Toolbox:
        return Toolbox(tool for param, spec in self.tool_specs() for tool in spec.offered(param))

    def build_chat(
        self, messages: list[Message], effort: ReasoningEffort | None = None, **variables: Any
    ) -> Chat:
        """Joins these fields with the messages. `chat_template_kwargs` wins over the other variables."""
        if effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        variables |= self.chat_template_kwargs
        self._check_continuation(messages)
        budget = self.thinking_token_budget
        if variables.get("enable_thinking") is False and effort == "none":
            budget = 0  # for the templates that have no switch
        toolbox = self.toolbox()
        functions = toolbox.functions()
        mode, names = self.tool_choice.resolve(toolbox)
        if mode == "required" and not (functions if names is None else names) and self.hosted_tools:
            fault = "tool_choice requires a call, but it leaves only hosted tools, which Octavo cannot offer."
            raise RequestError(fault, "tool_choice", hint="Offer a function that does their job.")
        return Chat(
            [toolbox.with_calls_renamed(message) for message in messages],
            functions,
            tool_choice=mode,
            allowed_tools=names,
            parallel=self.parallel_tool_calls and self.tool_choice.type == "allowed_tools",
            variables=variables,
            continues=self.continue_final_message,
            reasoning_budget=None if budget == -1 else budget,
        )

    def _check_continuation(self, messages: list[Message]) -> None:
        param = "continue_final_message"
        if not self.continue_final_message:
            return
        if self.add_generation_prompt:
            raise RequestError(f"Give {param} or add_generation_prompt, not both.", param)
        if not messages or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
            raise RequestError(f"{param} needs a last message from the assistant, with no tool calls.", param)
