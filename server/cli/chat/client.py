"""The client through which `chat` and `complete` reach a model: in this process, or behind a URL."""

import gc
import json
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from octavo.model.errors import ModelError
from octavo.server.cli.http_client import HttpClient
from octavo.server.cli.options import variable_name
from octavo.server.errors import SettingsError
from octavo.server.settings import (
    DEFAULT_MODEL,
    EngineSettings,
    ModelSettings,
    RegistrySettings,
    ReplySettings,
    flag_name,
)

if TYPE_CHECKING:
    from octavo.model.loader import Model

Messages = list[dict[str, Any]]


class TokenUsage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class ReplyDelta(NamedTuple):
    """What is new in a streamed reply."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    usage: TokenUsage | None = None  # at the end, if the server reports it


class ChatClient(Protocol):
    model_name: str

    def reply(self, prompt: str | Messages, settings: ReplySettings) -> Generator[ReplyDelta]:
        """Streams the completion of a string, or the reply to some messages. It may raise RequestError.

        Closing the generator aborts the request. The settings must have been through `with_schema_loaded`.
        """

    def model_names(self) -> list[str]:
        """Lists the models that it could switch to."""

    def switch(self, model: str) -> None:
        """Goes on with another model. If it raises, the present one stays."""


@contextmanager
def open_client(
    model: str | None, url: str | None, api_key: str | None, settings: ModelSettings, *, for_chat: bool
) -> Iterator[ChatClient]:
    """Connects to the server at `url`, or without one, loads the model into this process."""
    if url is not None:
        _reject_model_flags(settings)
        yield _RemoteClient(HttpClient(url, model, api_key))
        return
    with closing(_LocalClient(model or DEFAULT_MODEL, settings, for_chat=for_chat)) as client:
        yield client


def with_schema_loaded(settings: ReplySettings) -> ReplySettings:
    """Checks --json-schema, and replaces a file's name with its text, since a pipe can be read only once."""
    source = settings.json_schema
    if source is None:
        return settings
    try:
        schema = json.loads(source if source.lstrip().startswith("{") else Path(source).read_bytes())
    except (OSError, ValueError) as error:
        raise SettingsError(f"--json-schema must be a JSON object, or a file of one: {error}") from None
    if not isinstance(schema, dict):
        raise SettingsError("--json-schema must be a JSON object, or a file of one")
    return replace(settings, json_schema=json.dumps(schema))


def _reject_model_flags(settings: ModelSettings) -> None:
    """Refuses a flag that a remote server would ignore. An OCTAVO_* variable may be meant for that server."""
    for setting in fields(settings):
        if getattr(settings, setting.name) != setting.default and variable_name(setting) not in os.environ:
            raise SettingsError(f"{flag_name(setting.name)} is the server's to set, and cannot go with --url")


def _sampling_fields(settings: ReplySettings) -> dict[str, Any]:
    """Returns the sampling parameters that were given, so that the others take the model's defaults."""
    given = {name: value for name, value in asdict(settings).items() if value not in (None, ())}
    given.pop("json_schema", None)
    return given


def _without_template(name: str) -> SettingsError:
    return SettingsError(f"{name} has no chat template; use `octavo complete`, or --chat-template")


class _LocalClient:
    """Runs the model in this process. It imports the engine late, since a remote client needs none of it."""

    def __init__(self, model: str, settings: ModelSettings, *, for_chat: bool) -> None:
        self._first_model = model
        self._settings = EngineSettings(**asdict(settings), max_num_seqs=1)
        self._for_chat = for_chat
        self._start(model, self._read(model))

    def model_names(self) -> list[str]:
        from octavo.server.runtime.registry.catalog import Catalog

        names = [self._first_model]
        for found in Catalog(RegistrySettings(on_demand=True)).scan():
            with suppress(ModelError, SettingsError):
                self._read(found.name, downloads=False)
                names.append(found.name)
        return list(dict.fromkeys(names))

    def switch(self, model: str) -> None:
        """The two may not fit together, so it closes the present one first, and may have to reload it."""
        from octavo.server.runtime.registry.heap import trim_heap

        checked = self._read(model)
        try:
            self._engine.close()
            gc.collect()
            trim_heap()
            self._start(model, checked)
        except BaseException:
            self._start(self._source, self._read(self._source, downloads=False))
            raise

    def _settings_of(self, source: str) -> EngineSettings:
        from octavo.server.runtime.registry.specs import common_settings

        return self._settings if source == self._first_model else common_settings(self._settings)

    def _read(self, source: str, *, downloads: bool = True) -> "Model":
        """Reads a model short of its weights, and checks that it can do what the command wants."""
        from octavo.server.runtime.startup import read_model

        settings = self._settings_of(source)
        model = read_model(source, settings, downloads=downloads)
        if not model.plan.generates:
            raise SettingsError(f"{model.name} makes no text; `octavo serve` offers its embeddings or scores")
        if self._for_chat and not (settings.chat_template or "default" in model.tokenizer.chat_templates):
            raise _without_template(model.name)
        return model

    def _start(self, source: str, model: "Model") -> None:
        from octavo.server.engine.sync_engine import SyncEngine
        from octavo.server.runtime.startup import free_memory, size_runtime

        engine_config = size_runtime(model, self._settings_of(source), free_memory())
        if self._for_chat and engine_config.request_builder.chat_format is None:  # its own is not valid
            raise _without_template(model.name)
        self._engine = SyncEngine(engine_config.start(progress=True))
        self._source = source
        self.model_name = model.name

    def reply(self, prompt: str | Messages, settings: ReplySettings) -> Generator[ReplyDelta]:
        from octavo.server.decoding.grammar.rules import json_rule
        from octavo.server.decoding.sampling.params import SamplingParams
        from octavo.server.protocol.messages import ChatMessage, template_messages
        from octavo.server.text.chat import Chat

        request_builder = self._engine.runtime.request_builder
        params = SamplingParams(**_sampling_fields(settings))
        schema = settings.json_schema
        content = None if schema is None else json_rule("--json-schema", json.loads(schema))
        if isinstance(prompt, str):
            request = request_builder.completion([prompt], params, content=content)
        else:
            messages = template_messages([ChatMessage.model_validate(message) for message in prompt])
            request = request_builder.chat(Chat(messages), params, content=content)
        with closing(self._engine.generate([request.compiled()])) as steps:
            for _, deltas in steps:
                for delta in deltas:
                    yield ReplyDelta(delta.text, delta.reasoning, delta.finish_reason)
                    if usage := delta.usage:
                        counts = TokenUsage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
                        yield ReplyDelta(usage=counts)

    def close(self) -> None:
        self._engine.close()


class _RemoteClient:
    """Uses any OpenAI-compatible server."""

    def __init__(self, http: HttpClient) -> None:
        self._http = http
        self.model_name = http.model

    def model_names(self) -> list[str]:
        return self._http.text_models()

    def switch(self, model: str) -> None:
        self._http.check_model(model)
        self._http.model = model
        self.model_name = model

    def reply(self, prompt: str | Messages, settings: ReplySettings) -> Generator[ReplyDelta]:
        body: dict[str, Any]
        if isinstance(prompt, str):
            route = "/completions"
            body = {"prompt": prompt}
        else:
            route = "/chat/completions"
            body = {"messages": prompt}
        body |= _sampling_fields(settings)
        if settings.json_schema is not None:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": json.loads(settings.json_schema)},
            }
        with closing(self._http.stream(route, body)) as chunks, self._http.translating_errors():
            for chunk in chunks:
                for choice in chunk.get("choices", ()):
                    delta = choice.get("delta") or {"content": choice.get("text")}
                    text = delta.get("content") or ""
                    reasoning = delta.get("reasoning_content") or ""
                    yield ReplyDelta(text, reasoning, choice.get("finish_reason"))
                if usage := chunk.get("usage"):
                    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                    counts = TokenUsage(usage["prompt_tokens"], cached_tokens, usage["completion_tokens"])
                    yield ReplyDelta(usage=counts)
