"""`LLM`, which runs a model in the caller's process, with no HTTP server."""

import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeAlias, Unpack

import numpy as np
from numpy.typing import NDArray

from octavo.server.decoding.sampling.params import SamplingParams
from octavo.server.engine.pooling import check_dimensions, embedding
from octavo.server.engine.request import Delta, Request, merge
from octavo.server.engine.sync_engine import SyncEngine
from octavo.server.errors import RequestError
from octavo.server.library.arguments import refuse_unknown_keywords, settings_from, validate_arguments
from octavo.server.library.errors import in_python_terms
from octavo.server.library.options import ChatOptions, Options, validate_options
from octavo.server.library.requests import (
    BatchParams,
    EmbeddingOptions,
    chat_request,
    chat_requests,
    completion_request,
    completion_requests,
    validate_prompts,
)
from octavo.server.library.results import Output, Result, to_output, to_results
from octavo.server.progress import progress_bar
from octavo.server.runtime.startup import Runtime, start_runtime
from octavo.server.settings import DEFAULT_MODEL, EngineSettings

log = logging.getLogger("octavo")

P = ParamSpec("P")
Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]

# The limits on prompts guard a server against its clients, and here there are none.
_UNLIMITED_PROMPTS = {"max_prompts": 10**6, "max_prompt_tokens": 10**12, "max_image_bytes": 10**12}


@dataclass(frozen=True)
class _Arguments(EngineSettings):
    """The signature of `LLM()`, so that a type checker knows every setting though each is declared once."""

    model: str | os.PathLike[str] = DEFAULT_MODEL
    progress: bool = True
    lora: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = field(default=(), kw_only=True)  # type: ignore[assignment]


def _with_signature_of(
    _: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Makes a decorator that gives a method the parameters of another callable, for type checkers only."""
    return lambda method: method


class LLM:
    """Loads and compiles `model`: a Hugging Face name, a folder or a model file.

    The keyword arguments are the engine's flags in `octavo serve`, such as `threads` and `quantization`.
    Several threads may share it, and their calls are batched together. `close` it, or use it in a `with`.
    """

    @_with_signature_of(_Arguments)
    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, progress: bool = True, **settings: Any
    ) -> None:
        refuse_unknown_keywords(settings, [setting.name for setting in fields(EngineSettings)])
        with in_python_terms():
            engine_settings = settings_from(EngineSettings, _UNLIMITED_PROMPTS | settings)
            runtime = start_runtime(os.fspath(model), engine_settings, progress=progress)
        for note in runtime.model.checkpoint.notes:  # which a server has in its banner
            log.warning("%s", note)
        self.model: str = runtime.model.name
        self.max_model_len: int = runtime.request_builder.context
        self._shows_progress = progress
        self._sync_engine = SyncEngine(runtime)
        # This also runs at exit, when no thread may be in compiled code.
        weakref.finalize(self, self._sync_engine.close)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: BatchParams = None,
        **options: Unpack[Options],
    ) -> list[Result]:
        """Continues texts, or lists of token ids, as one batch. Returns a result for each, in order."""
        with in_python_terms():
            if isinstance(prompts, list) and any(isinstance(each, Mapping) for each in prompts):
                raise RequestError("generate() takes texts. For messages, use chat().", "prompts")
            validated = validate_options(options, chat=False)
            batch = validate_prompts(prompts)
            builder = self._runtime.request_builder
            return self._results(completion_requests(builder, batch, sampling_params, validated))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: BatchParams = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Answers a conversation, or a list of them as one batch. Returns a result for each, in order."""
        with in_python_terms():
            validated = validate_options(options, chat=True)
            builder = self._runtime.request_builder
            return self._results(chat_requests(builder, messages, sampling_params, validated))

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Output]:
        """Yields the reply to one text or one conversation piece by piece. Leaving the loop stops it."""
        with in_python_terms():
            is_chat = _is_conversation(prompt)
            validated = validate_options(options, chat=is_chat)
            builder = self._runtime.request_builder
            if is_chat:
                return self._stream(chat_request(builder, prompt, sampling_params, validated))
            batch = validate_prompts(prompt)
            if len(batch) != 1:
                raise RequestError("stream() takes one prompt. For several, use generate().", "prompt")
            return self._stream(completion_request(builder, batch, sampling_params, validated))

    def embed(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        dimensions: int | None = None,
        truncate: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Literal["left", "right"] | None = None,
    ) -> NDArray[np.float32]:
        """Returns an array with a row for each text. `dimensions` keeps only so many of a row's elements.

        A text that is too long is refused, unless it is to be cut: by `truncate` where sentence-transformers
        would cut it, or by `truncate_prompt_tokens` to that many tokens.
        """
        with in_python_terms():
            model = self._runtime.model
            batch = validate_prompts(texts)
            options = validate_arguments(
                EmbeddingOptions,
                dimensions=dimensions,
                truncate=truncate,
                truncate_prompt_tokens=truncate_prompt_tokens,
                truncation_side=truncation_side,
            )
            dimensions = options.dimensions
            check_dimensions(model, dimensions)
            truncation = options.to_truncation()
            builder = self._runtime.request_builder
            requests = [builder.pooling("embed", batch, "texts", truncation=truncation)] if batch else []
            pooled = [delta for deltas in self._collect(requests, "Embedding") for delta in deltas]
        vectors = np.array([embedding(model, delta, dimensions) for delta in pooled], np.float32)
        return vectors.reshape(len(batch), dimensions or model.plan.embedding_width)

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

    def _stream(self, request: Request) -> Generator[Output]:
        tokenizer = self._runtime.model.tokenizer
        with closing(self._sync_engine.generate([request])) as steps:
            for _, deltas in steps:
                yield from (to_output(delta, request.params.n, tokenizer) for delta in deltas)

    def _results(self, requests: list[Request]) -> list[Result]:
        tokenizer = self._runtime.model.tokenizer
        results = []
        for request, choices in zip(requests, self._collect(requests, "Generating"), strict=True):
            results += to_results(request, choices, tokenizer)
        return results

    def _collect(self, requests: list[Request], label: str) -> list[list[Delta]]:
        """Runs the requests under a progress bar. For each, it returns one merged delta for each choice."""
        collected: dict[Request, list[Delta]] = {request: [] for request in requests}
        total = sum(request.num_choices for request in requests)
        done = 0
        with (
            progress_bar(label, shown=self._shows_progress and total > 1) as report,
            closing(self._sync_engine.generate(requests)) as steps,
        ):
            for request, deltas in steps:
                collected[request] += deltas
                done += sum(delta.finish_reason is not None for delta in deltas)
                report(done, total)
        return list(map(merge, collected.values()))


def _is_conversation(prompt: object) -> bool:
    """Tells a list of messages from a text, a list of texts and a list of token ids."""
    return isinstance(prompt, list | tuple) and not all(isinstance(item, str | Integral) for item in prompt)
