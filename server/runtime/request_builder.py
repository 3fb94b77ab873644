"""Turns prompts and chats into requests, and refuses what the engine could not honour."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from octavo.model.backends.reference.head import HeadRunner
from octavo.model.loader import Model
from octavo.server.decoding.grammar.messages import Rule
from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.request import ReasoningBudget, Request
from octavo.server.errors import RequestError
from octavo.server.images.chat_images import ChatImages
from octavo.server.runtime import machine
from octavo.server.runtime.constraints import GrammarBuilder, allowed_tools, reply_form
from octavo.server.runtime.params import ParamsResolver, check_count
from octavo.server.runtime.pooling_inputs import PoolingEncoder
from octavo.server.runtime.prompts import PromptEncoder, characters_in
from octavo.server.runtime.truncation import Truncation
from octavo.server.settings import EngineSettings
from octavo.server.text.chat import Chat
from octavo.server.text.infill import infill_prompt
from octavo.server.text.reply_formats.reply_form import ReplyForm
from octavo.server.text.templating.chat_format import ChatFormat

_MOST_CHARACTERS_PER_TOKEN = 32  # of a prediction, which is only a hint
_LONGEST_PREDICTION = 1 << 18  # characters


class RequestBuilder:
    """Builds a `Request` for each kind of call, or raises RequestError. Several threads may use it.

    Long prompts and schemas are slow, so keep it off the event loop. A request's grammar is not compiled yet.
    Compile it before the engine gets the request, or the engine waits for it.
    """

    def __init__(
        self, model: Model, chat_format: ChatFormat | None, context: int, limits: EngineSettings
    ) -> None:
        self._limits = limits
        self.prompts = PromptEncoder(model, context, limits.max_prompt_tokens)
        self._images = ChatImages(model, limits, machine.available_physical_memory)
        self._tokenizer = model.tokenizer
        self._vocab_size = model.plan.vocab_size
        self.chat_format = chat_format
        self.context = context
        self._model = model
        self._params = ParamsResolver(model, self.prompts, limits)
        self._grammars = GrammarBuilder(model, chat_format.markers if chat_format else {}, limits)
        heads = {"embed": model.plan.embedding_head, "classify": model.plan.label_head}
        self._head_runners = {task: HeadRunner(head) for task, head in heads.items() if head}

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
        params = self._params.resolve(params)
        check_count(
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
        return self._with_stop_tokens(self._grammars.constrain(request, content, []))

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
        chat_format = self._chat_format()
        tools = allowed_tools(chat)
        if len(chat.messages) > self.context:
            raise self.prompts.far_too_long("messages")
        params = self._params.resolve(params)
        chat = self._images.fitted(chat)
        prompt = self.prompts.reject_if_too_long(self._rendered(chat), "messages")
        images = self._images.read(chat, params.cache_salt)
        self.prompts.check_image_tokens(sum(image.layout.tokens for image in images), "messages")
        ids = self._tokenizer.encode_escaped(self._images.with_tokens(prompt, images))
        ids = self.prompts.checked(ids, "messages", has_reply=params.max_tokens != 0)
        start = chat_format.start_of_reply(
            chat, prompt, forced=bool(content) or chat.tool_choice == "required"
        )
        form = reply_form(chat, tools, chat_format.reply_format, start, structured=content is not None)
        request = Request(
            [ids],
            params,
            chat=True,
            continues=chat.continues,
            tiles=self._images.tiles(ids, images),
            form=form,
            reasoning_budget=self._reasoning_budget(chat, form),
            visible_tokens=frozenset(chat_format.text_markers.values()),
            logprobs=logprobs,
        )
        if prediction:
            opening = prediction[: min(_MOST_CHARACTERS_PER_TOKEN * self.context, _LONGEST_PREDICTION)]
            guesses = self._tokenizer.encode_fragment(opening)[: self.context]
            request = replace(request, prediction=[token for token in guesses if token < self._vocab_size])
        request = self._grammars.constrain(request, content, tools if chat.tool_choice != "none" else [])
        return self._with_stop_tokens(request)

    def pooling(
        self,
        task: Literal["embed", "classify"],
        inputs: Sequence[str | list[int]],
        param: str,
        salt: str = "",
        truncation: Truncation | None = None,
        *,
        query: str | None = None,
        instruction: str | None = None,
    ) -> Request:
        """Builds a request for a vector of each input, which is a text or token ids.

        With a `query`, the inputs are documents. A classifier gets the query with each, and the `instruction`
        too if it has a prompt for pairs. For embeddings, the query's vector comes before theirs.
        """
        model = self._model
        params = SamplingParams(max_tokens=0, cache_salt=salt)
        if task == "classify" and not model.label_count:
            raise RequestError(
                "This model has no classifier. Serve a cross-encoder, or use /v1/embeddings.", "model"
            )
        check_count(len(inputs), self._limits.max_prompts, param, "items", "--max-prompts")
        texts = [each for each in inputs if not isinstance(each, list)]
        repeats = len(inputs) if task == "classify" else 1
        self.prompts.check_total_text([*texts, *[query, instruction] * repeats], param)
        truncation = truncation or Truncation()
        if truncation.enabled is None:
            truncation = replace(truncation, enabled=self._limits.truncate_inputs)
        encoder = PoolingEncoder(model, self.prompts, truncation)
        encoded = [encoder.single(query, "query")] if task == "embed" and query is not None else []
        total = sum(len(each.ids) for each in encoded)
        for number, each in enumerate(inputs):
            name = f"{param}[{number}]"
            if task == "classify" and query is not None and isinstance(each, str):
                encoded.append(encoder.pair(query, each, instruction, name))
            else:
                encoded.append(encoder.single(each, name, is_document=query is not None))
            total += len(encoded[-1].ids)
            self.prompts.check_total_tokens(total, param)
        default = "last" if model.plan.causal else "cls"
        pooling = default if task == "classify" else model.checkpoint.readout.pooling or default
        runner = self._head_runners.get(task)
        if runner and runner.head.pooling:
            pooling = runner.head.pooling
        prompts = [each.ids for each in encoded]
        second_texts = [each.second_start for each in encoded]
        return Request(prompts, params, task=task, pooling=pooling, head=runner, second_texts=second_texts)

    def chat_tokens(self, chat: Chat) -> list[int]:
        """Tokenizes a chat, even one that would not fit the context. It decodes no image."""
        chat = self._images.fitted(chat)
        prompt = self.prompts.reject_if_uncountable(self._rendered(chat), "messages")
        images = self._images.read(chat, salt="")
        self.prompts.check_countable(sum(image.layout.tokens for image in images), "messages")
        return self._tokenizer.encode_escaped(self._images.with_tokens(prompt, images))

    def close(self) -> None:
        self._grammars.close()

    def _rendered(self, chat: Chat) -> str:
        tools = [vars(tool) for tool in chat.tools]
        if characters_in([chat.messages, tools, chat.variables]) > self.prompts.longest_text:
            raise self.prompts.far_too_long("messages")
        return self._chat_format().render(chat)

    def _reasoning_budget(self, chat: Chat, form: ReplyForm) -> ReasoningBudget | None:
        if chat.reasoning_budget is None:
            return None
        closing = form.format.reasoning.end.rstrip()
        # Where the content is marked too, a model that has no grammar could start to reason again and again.
        if form.format.content and not form.constrained:
            closing = form.format.reasoning.end + form.format.content.starts[0]
        tokens = self._tokenizer.encode_marked(closing, self._chat_format().markers)
        return ReasoningBudget(chat.reasoning_budget, tokens)

    def _with_stop_tokens(self, request: Request) -> Request:
        """Notes the control tokens that stop strings spell, since a reply's text leaves those out."""
        spelt = {token for stop in request.params.stop for token in self._tokenizer.encode(stop, bos=False)}
        tokens = (spelt & self._tokenizer.control_tokens) - request.visible_tokens
        spellings = {token: self._tokenizer.to_bytes([token]).decode(errors="replace") for token in tokens}
        return replace(request, stop_tokens={token: text for token, text in spellings.items() if text})

    def _check_generates(self) -> None:
        if not self._model.plan.generates:
            route = "/v1/rerank" if self._model.label_count == 1 else "/v1/embeddings"
            raise RequestError("This model makes no text.", "model", hint=f"Use {route}.")

    def _chat_format(self) -> ChatFormat:
        if self.chat_format is None:
            hint = "Use /v1/completions, or start with --chat-template."
            raise RequestError("This model has no chat template.", "messages", hint=hint)
        return self.chat_format
