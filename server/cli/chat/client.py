"""The client through which `chat` and `complete` reach a model: in this process, or behind a URL."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from octavo.server.cli.http_client import HttpClient
from octavo.server.cli.options import variable_name
from octavo.server.errors import SettingsError
from octavo.server.settings import DEFAULT_MODEL, EngineSettings, ModelSettings, ReplySettings, flag_name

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


class _LocalClient:
    """Runs the model in this process. It imports the engine late, since a remote client needs none of it."""

    def __init__(self, model: str, settings: ModelSettings, *, for_chat: bool) -> None:
        from octavo.server.engine.sync_engine import SyncEngine
        from octavo.server.runtime.startup import prepare_runtime

        engine_config = prepare_runtime(model, EngineSettings(**asdict(settings), max_num_seqs=1))
        name = engine_config.model.name
        if not engine_config.model.plan.generates:
            raise SettingsError(f"{name} makes no text; `octavo serve` offers its embeddings or scores")
        if for_chat and engine_config.request_builder.chat_format is None:
            raise SettingsError(f"{name} has no chat template; use `octavo complete`, or --chat-template")
        self.model_name = name
        self._engine = SyncEngine(engine_config.start(progress=True))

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
