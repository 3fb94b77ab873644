"""A model that runs in the caller's process."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, Unpack

import numpy as np
from numpy.typing import NDArray

from octavo.server.decoding.sampling.params import Integer, SamplingParams
from octavo.server.engine.pooling import check_dimensions, embedding
from octavo.server.engine.request import Delta, Request, merge, total_usage
from octavo.server.engine.sync_engine import SyncEngine
from octavo.server.errors import RequestError
from octavo.server.library.arguments import (
    ChatOptions,
    CheckedOptions,
    Conversation,
    Options,
    checked,
    checked_options,
    in_python_terms,
    refuse_unknown,
    settings_from,
)
from octavo.server.library.results import Output, Result, output_of
from octavo.server.progress import progress_bar
from octavo.server.protocol.messages import for_template
from octavo.server.protocol.refusals import Prompts
from octavo.server.protocol.validation import RequestModel
from octavo.server.runtime.startup import Runtime, start_runtime
from octavo.server.settings import DEFAULT_MODEL, EngineSettings

P = ParamSpec("P")
Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class _Arguments(EngineSettings):
    """Lends `LLM` its signature, so that a checker knows every setting though each is declared once."""

    model: str | os.PathLike[str] = DEFAULT_MODEL
    progress: bool = True


def _signed_as(
    _: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    return lambda method: method


class _Prompts(RequestModel):
    prompts: Prompts


class _Dimensions(RequestModel):
    dimensions: Integer | None = None


class LLM:
    """Loads and compiles `model`: a Hugging Face name, a folder or a model file.

    The keyword arguments are the engine's flags in `octavo serve`, such as `threads` and `quantization`.
    Several threads may share it, and their calls are batched together. `close` it, or use it in a `with`.
    """

    @_signed_as(_Arguments)
    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, progress: bool = True, **settings: Any
    ) -> None:
        refuse_unknown(settings, [setting.name for setting in fields(EngineSettings)])
        with in_python_terms():
            # The limits on prompts guard a server against its clients, and here there are none.
            unlimited = {"max_prompts": 10**6, "max_prompt_tokens": 10**12}
            chosen = settings_from(EngineSettings, unlimited | settings)
            runtime = start_runtime(os.fspath(model), chosen, progress=progress)
        self.model: str = runtime.model.name
        self.max_model_len: int = runtime.request_builder.context
        self._shows_progress, self._sync_engine = progress, SyncEngine(runtime)
        weakref.finalize(
            self, self._sync_engine.close
        )  # also at exit, when no thread may be in compiled code

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None, **options: Unpack[Options]
    ) -> list[Result]:
        """Continues texts, or lists of token ids, as one batch. Returns a result for each, in order."""
        with in_python_terms():
            if isinstance(prompts, list) and any(isinstance(each, Mapping) for each in prompts):
                raise RequestError("generate() takes texts. For messages, use chat().", "prompts")
            given, items = checked_options(options, chat=False), _prompts(prompts)
            return self._results(self._completions(items, sampling_params, given))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Answers a conversation, or a list of them as one batch. Returns a result for each, in order."""
        with in_python_terms():
            given = checked_options(options, chat=True)
            is_batch = isinstance(messages, list | tuple) and all(
                isinstance(m, list | tuple) for m in messages
            )
            batch = list(messages) if is_batch else [messages]
            requests = []
            for number, params in enumerate(_one_each(sampling_params, len(batch))):
                with _naming(f"Conversation {number}: " if is_batch else ""):
                    requests.append(self._chat(batch[number], params, given))
            return self._results(requests)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Output]:
        """Yields the reply to one text or one conversation piece by piece. Leaving the loop stops it."""
        with in_python_terms():
            is_chat = isinstance(prompt, list | tuple) and not all(
                isinstance(p, str | Integral) for p in prompt
            )
            given = checked_options(options, chat=is_chat)
            if is_chat:
                return self._pieces(self._chat(prompt, sampling_params, given))
            if len(items := _prompts(prompt)) != 1:
                raise RequestError("stream() takes one prompt. For several, use generate().", "prompt")
            return self._pieces(self._completion(items, sampling_params, given))

    def embed(
        self, texts: Prompt | Iterable[Prompt], *, dimensions: int | None = None
    ) -> NDArray[np.float32]:
        """A vector for each text: [texts, dimensions]. `dimensions` keeps only the first so many."""
        with in_python_terms():
            model, items = self._runtime.model, _prompts(texts)
            dimensions = checked(_Dimensions, dimensions=dimensions).dimensions
            check_dimensions(model, dimensions)
            requests = [self._embedding(items)] if items else []
            choices = [delta for deltas in self._collect(requests, "Embedding") for delta in deltas]
        vectors = np.array([embedding(model, delta, dimensions) for delta in choices], np.float32)
        return vectors.reshape(len(items), dimensions or model.plan.hidden.width)

    def close(self) -> None:
        """Ends every thread and lets go of the model. Calls that are still running get a RequestError."""
        self._sync_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self.model!r})"

    @property
    def _runtime(self) -> Runtime:
        return self._sync_engine.runtime

    def _completions(
        self, prompts: list[str | list[int]], params: Params, given: CheckedOptions
    ) -> list[Request]:
        if prompts and not isinstance(params, Sequence):
            try:
                return [self._completion(prompts, params, given)]  # so that a grammar is compiled once
            except RequestError as error:
                if error.param == "prompt" and len(prompts) > 1:  # finds which
                    self._completions(prompts, [_params(params)] * len(prompts), CheckedOptions())
                raise
        requests = []
        for number, own in enumerate(_one_each(params, len(prompts))):
            with _naming(f"Prompt {number}: " if len(prompts) > 1 else ""):
                requests.append(self._completion([prompts[number]], own, given))
        return requests

    def _completion(self, prompts: list[str | list[int]], params: object, given: CheckedOptions) -> Request:
        request_builder = self._runtime.request_builder
        request = request_builder.completion(
            prompts, _params(params), content=given.content(), logprobs=given.logprobs
        )
        return request.compiled()

    def _embedding(self, texts: list[str | list[int]]) -> Request:
        try:
            return self._runtime.request_builder.pooled("embed", texts, "texts")
        except RequestError:
            for number, text in enumerate(texts if len(texts) > 1 else ()):  # finds which
                with _naming(f"Text {number}: "):
                    self._embedding([text])
            raise

    def _chat(self, messages: object, params: object, given: CheckedOptions) -> Request:
        if isinstance(messages, str):
            raise RequestError(
                'messages must be a list, like [{"role": "user", "content": ...}].', "messages"
            )
        chat = given.chat(
            for_template(checked(Conversation, messages=messages).messages), given.reasoning_effort
        )
        return self._runtime.request_builder.chat(
            chat, _params(params), content=given.content(), logprobs=given.logprobs
        ).compiled()

    def _pieces(self, request: Request) -> Generator[Output]:
        tokenizer = self._runtime.model.tokenizer
        with closing(self._sync_engine.generate([request])) as steps:
            for _, deltas in steps:
                yield from (output_of(delta, request.params.n, tokenizer) for delta in deltas)

    def _results(self, requests: list[Request]) -> list[Result]:
        results, tokenizer = [], self._runtime.model.tokenizer
        for request, choices in zip(requests, self._collect(requests, "Generating"), strict=True):
            n = request.params.n
            for number, prompt in enumerate(request.prompts):
                own = choices[number * n : (number + 1) * n]
                results.append(Result(prompt, [output_of(d, n, tokenizer) for d in own], total_usage(own)))
        return results

    def _collect(self, requests: list[Request], label: str) -> list[list[Delta]]:
        """Each request's choices, whole."""
        collected: dict[Request, list[Delta]] = {request: [] for request in requests}
        done, total = 0, sum(request.choices for request in requests)
        with (
            progress_bar(label, shown=self._shows_progress and total > 1) as report,
            closing(self._sync_engine.generate(requests)) as steps,
        ):
            for request, deltas in steps:
                collected[request] += deltas
                done += sum(delta.finish_reason is not None for delta in deltas)
                report(done, total)
        return list(map(merge, collected.values()))


def _prompts(given: object) -> list[str | list[int]]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    listed = list(given) if is_many and isinstance(given, Iterable) else given
    return [] if listed == [] else checked(_Prompts, prompts=listed).prompts


def _params(given: object) -> SamplingParams:
    if not isinstance(given, SamplingParams | None):
        raise TypeError(f"sampling_params must be a SamplingParams, not a {type(given).__name__}")
    return given or SamplingParams()


def _one_each(params: Params, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, Sequence):
        return [params] * count
    if len(params) != count:
        raise RequestError(f"There are {count} prompts but {len(params)} sampling_params.", "sampling_params")
    return params


@contextmanager
def _naming(prefix: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(
            prefix + error.fault, error.param, error.code, error.status, hint=error.hint
        ) from None
