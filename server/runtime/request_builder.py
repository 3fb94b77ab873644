"""Turns prompts and chats into requests, and refuses what the engine could not honour."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import ValidationError

from octavo.model.errors import ModelError
from octavo.model.loader import Model
from octavo.server.decoding.grammar.matcher import Grammar
from octavo.server.decoding.grammar.messages import Definition, Limits, Rule
from octavo.server.decoding.grammar.rules import arguments_rule
from octavo.server.decoding.grammar.workers import GrammarWorkers
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.request import Request
from octavo.server.errors import RequestError
from octavo.server.runtime.prompts import PromptEncoder, characters_in
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import Chat, ChatFormat, Tool
from octavo.server.text.infill import infill_prompt
from octavo.server.text.reply_formats.reply_form import END_THINK, THINK, ReplyForm

_MOST_CHARACTERS_PER_TOKEN = 32  # of a prediction, which is only a hint
_LONGEST_PREDICTION = 1 << 18  # characters


class RequestBuilder:
    """Safe to use from several threads. Long prompts and schemas are slow: keep it off the event loop.

    A request's grammar is not compiled yet. Do that before the engine gets it, or the engine waits for it.
    """

    def __init__(
        self, model: Model, chat_format: ChatFormat | None, context: int, limits: EngineSettings
    ) -> None:
        self._limits = limits
        self.prompts = PromptEncoder(model, context, limits.max_prompt_tokens)
        self._tokenizer, self._vocab_size = model.tokenizer, model.plan.vocab_size
        self.chat_format, self.context, self._model = chat_format, context, model
        self._defaults = _sampling_defaults(model)
        spellings = (THINK, END_THINK, *(chat_format.syntax.markers if chat_format else ()))
        self._markers = {
            text: token for text in spellings if (token := model.tokenizer.find(text)) is not None
        }
        grammar_limits = Limits(limits.max_grammar_seconds, limits.max_grammar_mb)
        self._grammar_workers = GrammarWorkers(model.tokenizer, self._markers, grammar_limits)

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
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        self.prompts.check_total_text([*texts, *[suffix] * len(prompts)], "prompt")
        checked = []
        total = 0
        for prompt in prompts:
            if suffix:
                prompt = infill_prompt(self._tokenizer, prompt, suffix)
            ids = self.prompts.text(prompt, "prompt") if isinstance(prompt, str) else prompt
            checked.append(self.prompts.checked(ids, "prompt", has_reply=params.max_tokens != 0))
            total += len(ids)
            self.prompts.check_total_tokens(total, "prompt")
        echoes = [p if isinstance(p, str) else self._tokenizer.decode(p) for p in prompts] if echo else None
        form = ReplyForm(structured=content is not None)
        request = Request(checked, params, form=form, logprobs=logprobs, echoes=echoes)
        return self._with_stop_tokens(self._constrained(request, content, []))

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
        chat_format, tools = self._chat_format(), _allowed_tools(chat)
        if len(chat.messages) > self.context:
            raise self.prompts.far_too_long("messages")
        params = self._resolved(params)
        prompt = self.prompts.reject_if_too_long(self._rendered(chat), "messages")
        ids = self._tokenizer.encode_escaped(prompt)
        ids = self.prompts.checked(ids, "messages", has_reply=params.max_tokens != 0)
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
            start = prediction[: min(_MOST_CHARACTERS_PER_TOKEN * self.context, _LONGEST_PREDICTION)]
            guesses = self._tokenizer.encode_fragment(start)[: self.context]
            request = replace(request, prediction=[token for token in guesses if token < self._vocab_size])
        request = self._constrained(request, content, tools if chat.tool_choice != "none" else [])
        return self._with_stop_tokens(request)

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
        self.prompts.check_total_text([each for each in inputs if not isinstance(each, list)], param)
        encoded = []
        total = 0
        for each in inputs:
            encoded.append(self.prompts.whole(each, param))
            total += len(encoded[-1][0])
            self.prompts.check_total_tokens(total, param)
        usual = "last" if model.plan.causal else "cls"
        pooling = usual if task == "classify" else model.checkpoint.readout.pooling or usual
        prompts = [ids for ids, _ in encoded]
        return Request(prompts, params, task=task, pooling=pooling, second_texts=[at for _, at in encoded])

    def chat_tokens(self, chat: Chat) -> list[int]:
        return self._tokenizer.encode_escaped(
            self.prompts.reject_if_uncountable(self._rendered(chat), "messages")
        )

    def close(self) -> None:
        self._grammar_workers.close()

    def _rendered(self, chat: Chat) -> str:
        tools = [vars(tool) for tool in chat.tools]
        if characters_in([chat.messages, tools, chat.variables]) > self.prompts.longest_text:
            raise self.prompts.far_too_long("messages")
        return self._chat_format().render(chat)

    def _with_stop_tokens(self, request: Request) -> Request:
        spelt = {token for stop in request.params.stop for token in self._tokenizer.encode(stop, bos=False)}
        tokens = (spelt & self._tokenizer.control_tokens) - request.shown
        spellings = {token: self._tokenizer.spell([token]).decode(errors="replace") for token in tokens}
        return replace(request, stop_tokens={token: text for token, text in spellings.items() if text})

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
        return replace(request, grammar=grammar, shown=frozenset(self._markers.values()))

    def _resolved(self, params: SamplingParams) -> SamplingParams:
        _at_most(params.n, self._limits.max_n, "n", "choices", "--max-n")
        _at_most(len(params.stop), self._limits.max_stops, "stop", "strings", "--max-stops")
        longest = max(map(len, params.stop), default=0)
        _at_most(longest, self._limits.max_stop_chars, "stop", "characters in one", "--max-stop-chars")
        self.prompts.check_ids(list(params.logit_bias), "logit_bias")
        self.prompts.check_ids(params.stop_token_ids, "stop_token_ids")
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


def _at_most(count: int, most: int, param: str, things: str, flag: str) -> None:
    if count > most:
        hint = f"The server's {flag} sets that."
        raise RequestError(f"{param}: a request may have at most {most} {things}.", param, hint=hint)


def _allowed_tools(chat: Chat) -> list[Tool]:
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


def _sampling_defaults(model: Model) -> dict[str, Any]:
    stated = model.checkpoint.sampling_defaults
    try:
        defaults = SamplingParams(**{k: stated.values[k] for k in SamplingParams.model_fields if k in stated})
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(stated.source, f"damaged: {fault['loc'][0]}: {fault['msg']}") from None
    return defaults.model_dump(exclude_unset=True)
