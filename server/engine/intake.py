"""Turns prompts and chats into requests, and refuses what the engine could not honour."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import ValidationError

from octavo.model.errors import ModelError
from octavo.model.loader import Model
from octavo.server.decoding.grammar import GrammarCompiler, Rule
from octavo.server.decoding.params import SamplingParams
from octavo.server.decoding.rules import json_rule
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import Chat, ChatFormat, Tool
from octavo.server.text.infill import infill_prompt
from octavo.server.text.reply_form import END_THINK, THINK, ReplyForm

_MOST_TOKENIZED = 1 << 18  # tokens that /tokenize always takes, since it is how a client finds an excess
_MOST_CHARACTERS_PER_TOKEN = 32  # of a prediction, which is only a hint


class Intake:
    """Safe to use from several threads. Long prompts and schemas are slow: keep it off the event loop."""

    def __init__(
        self, model: Model, chat_format: ChatFormat | None, context: int, limits: EngineSettings
    ) -> None:
        self._limits, self._most_counted = limits, max(_MOST_TOKENIZED, 2 * context)
        self._tokenizer, self._vocab_size = model.tokenizer, model.plan.vocab_size
        self.chat_format, self.context, self._model = chat_format, context, model
        self._defaults = _sampling_defaults(model)
        spellings = (THINK, END_THINK, *(chat_format.syntax.markers if chat_format else ()))
        self._markers = {
            text: token for text in spellings if (token := model.tokenizer.find(text)) is not None
        }
        self._compiler = GrammarCompiler(
            model.tokenizer, self._markers, limits.max_schema_chars, limits.max_grammar_seconds
        )

    def completion(
        self,
        prompts: Sequence[str | list[int]],
        params: SamplingParams,
        *,
        content: Rule | None = None,
        logprobs: int | None = None,
        echo: bool = False,
        suffix: str = "",
    ) -> Request:
        self._check_generates()
        params = self._resolved(params)
        _at_most(
            len(prompts) * params.n, self._limits.max_prompts, "prompt", "prompts times n", "--max-prompts"
        )
        if suffix and echo:
            raise RequestError("suffix cannot be used with echo. Leave one out.", "suffix")
        if suffix:
            prompts = [infill_prompt(self._tokenizer, prompt, suffix) for prompt in prompts]
        checked = [
            self._checked(
                self._tokenizer.encode(self._hopeful(p, "prompt")) if isinstance(p, str) else p,
                params,
                "prompt",
            )
            for p in prompts
        ]
        echoes = [p if isinstance(p, str) else self._tokenizer.decode(p) for p in prompts] if echo else None
        form = ReplyForm(structured=content is not None)
        request = Request(checked, params, form=form, logprobs=logprobs, echoes=echoes)
        return self._constrained(request, content, [])

    def chat(
        self,
        chat: Chat,
        params: SamplingParams,
        *,
        content: Rule | None = None,
        logprobs: int | None = None,
        prediction: str = "",
    ) -> Request:
        self._check_generates()
        chat_format, tools = self._chat_format(), _callable(chat)
        if len(chat.messages) > self.context:
            raise self._far_too_long("messages")
        params, prompt = self._resolved(params), self._hopeful(chat_format.render(chat), "messages")
        ids = self._checked(self._tokenizer.encode_escaped(prompt), params, "messages")
        form = ReplyForm(
            chat_format.reasoning(prompt, forced=bool(content) or chat.tool_choice == "required"),
            structured=content is not None,
            tools=tuple(tool.name for tool in tools),
            tool_choice=chat.tool_choice,
            parallel=chat.parallel,
            syntax=chat_format.syntax,
        )
        shown = frozenset(self._markers[tag] for tag in (THINK, END_THINK) if tag in self._markers)
        request = Request([ids], params, chat=True, form=form, shown=shown, logprobs=logprobs)
        if prediction:
            start = prediction[: _MOST_CHARACTERS_PER_TOKEN * self.context]
            guesses = self._tokenizer.encode_fragment(start)[: self.context]
            request = replace(request, prediction=[token for token in guesses if token < self._vocab_size])
        return self._constrained(request, content, tools if chat.tool_choice != "none" else [])

    def pooled(
        self,
        task: Literal["embed", "classify"],
        inputs: Sequence[str | tuple[str, str] | list[int]],
        param: str,
        salt: str = "",
    ) -> Request:
        """An input is a text, a pair of texts, or token ids."""
        model, params = self._model, SamplingParams(max_tokens=0, cache_salt=salt)
        if task == "classify" and not model.label_count:
            raise RequestError(
                "This model has no classifier. Serve a cross-encoder, or use /v1/embeddings.", "model"
            )
        _at_most(len(inputs), self._limits.max_prompts, param, "items", "--max-prompts")
        encoded = [self._whole(each, params, param) for each in inputs]
        usual = "last" if model.plan.causal else "cls"
        pooling = usual if task == "classify" else model.checkpoint.readout.pooling or usual
        prompts = [ids for ids, _ in encoded]
        return Request(prompts, params, task=task, pooling=pooling, second_texts=[at for _, at in encoded])

    def chat_tokens(self, chat: Chat) -> list[int]:
        return self._tokenizer.encode_escaped(self.countable(self._chat_format().render(chat), "messages"))

    def countable(self, text: str, param: str) -> str:
        """Tokenizing takes a hundred times a text's size in memory, so even counting has a limit."""
        if self._tokenizer.surely_exceeds(text, self._most_counted):
            self.check_countable(self._most_counted + 1, param)
        return text

    def check_countable(self, count: int, param: str) -> None:
        if count > self._most_counted:
            raise RequestError(f"{param} has over {self._most_counted:,} tokens. Split it.", param)

    def check_tokens(self, tokens: list[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{param}: token ids go from 0 to {self._vocab_size - 1}, not {token}.", param
                )

    def _whole(
        self, item: str | tuple[str, str] | list[int], params: SamplingParams, param: str
    ) -> tuple[list[int], int | None]:
        if isinstance(item, list):
            ids, second_text = item, None
        else:
            texts = [self._hopeful(text, param) for text in ([item] if isinstance(item, str) else item)]
            ids, second_text = self._tokenizer.encode_whole(*texts)
        if not ids:
            raise RequestError(f"{param} has an empty item.", param)
        return self._checked(ids, params, param), second_text

    def _hopeful(self, text: str, param: str) -> str:
        """Refuses a text that cannot possibly fit, without tokenizing all of it."""
        if self._tokenizer.surely_exceeds(text, self.context):
            raise self._far_too_long(param)
        return text

    def _far_too_long(self, param: str) -> RequestError:
        message = f"This model's maximum context length is {self.context} tokens, but the input has far more."
        return RequestError(f"{message} Shorten it.", param, "context_length_exceeded")

    def _check_generates(self) -> None:
        if not self._model.plan.generates:
            raise RequestError("This model makes no text.", "model", hint="Use /v1/embeddings.")

    def _chat_format(self) -> ChatFormat:
        if self.chat_format is None:
            hint = "Use /v1/completions, or start with --chat-template."
            raise RequestError("This model has no chat template.", "messages", hint=hint)
        return self.chat_format

    def _constrained(self, request: Request, content: Rule | None, tools: list[Tool]) -> Request:
        if not request.form.constrained:
            return request
        for name in ("min_tokens", "ignore_eos", "stop_token_ids"):
            if getattr(request.params, name):
                message = (
                    f"{name} cannot be used with tools or structured output, whose grammar ends the reply."
                )
                raise RequestError(message, name)
        rules = {f"tool_{n}": _arguments_rule(tool) for n, tool in enumerate(tools)}
        grammar = self._compiler.compile(
            request.form.grammars(), rules | ({"content": content} if content else {})
        )
        return replace(request, grammar=grammar, shown=frozenset(self._markers.values()))

    def _resolved(self, params: SamplingParams) -> SamplingParams:
        _at_most(params.n, self._limits.max_n, "n", "choices", "--max-n")
        _at_most(len(params.stop), self._limits.max_stops, "stop", "strings", "--max-stops")
        longest = max(map(len, params.stop), default=0)
        _at_most(longest, self._limits.max_stop_chars, "stop", "characters in one", "--max-stop-chars")
        self.check_tokens(list(params.logit_bias), "logit_bias")
        self.check_tokens(params.stop_token_ids, "stop_token_ids")
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            raise RequestError(f"min_tokens may be at most max_tokens, {params.max_tokens}.", "min_tokens")
        if (
            params.min_tokens
            and len({*params.stop_token_ids, *self._tokenizer.end_tokens}) == self._vocab_size
        ):
            raise RequestError("min_tokens cannot be met if stop_token_ids has every token.", "min_tokens")
        unstated = {
            name: value for name, value in self._defaults.items() if name not in params.model_fields_set
        }
        return params.model_copy(update=unstated)

    def _checked(self, prompt: list[int], params: SamplingParams, param: str) -> list[int]:
        if not prompt:
            if self._tokenizer.bos is None:
                raise RequestError("The prompt is empty, and this model has no token to start from.", param)
            prompt = [self._tokenizer.bos]
        if len(prompt) + (params.max_tokens != 0) > self.context:
            message = (
                f"This model's maximum context length is {self.context} tokens"
                f"{', reply included' * (params.max_tokens != 0)}, but the input has {len(prompt)}. "
                "Shorten it."
            )
            raise RequestError(message, param, "context_length_exceeded")
        self.check_tokens(prompt, param)
        return prompt


def _at_most(count: int, most: int, param: str, things: str, flag: str) -> None:
    if count > most:
        hint = f"The server's {flag} sets that."
        raise RequestError(f"{param}: a request may have at most {most} {things}.", param, hint=hint)


def _callable(chat: Chat) -> list[Tool]:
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


def _arguments_rule(tool: Tool) -> Rule:
    schema, param = tool.parameters or {"properties": {}}, f"tools[{tool.name}].parameters"
    if schema.get("type") not in (None, "object"):
        raise RequestError(f'{param} must be a schema of type "object".', param)
    return json_rule(param, schema | {"type": "object"}, lenient=not tool.strict)


def _sampling_defaults(model: Model) -> dict[str, Any]:
    stated = model.checkpoint.sampling_defaults
    try:
        defaults = SamplingParams(**{k: stated.values[k] for k in SamplingParams.model_fields if k in stated})
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(stated.source, f"damaged: {fault['loc'][0]}: {fault['msg']}") from None
    return defaults.model_dump(exclude_unset=True)
