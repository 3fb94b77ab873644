"""The model that `chat` and `complete` talk to: in this process, or behind a URL."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from octavo.server.cli.http_client import Client
from octavo.server.cli.options import variable_name
from octavo.server.errors import SettingsError
from octavo.server.settings import DEFAULT_MODEL, ModelSettings, ReplySettings, flag_name

Messages = list[dict[str, str]]


class Counts(NamedTuple):
    prompt: int
    cached: int
    reply: int


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    counts: Counts | None = None  # at the end, if the server tells them


class ChatClient(Protocol):
    name: str

    def reply(self, prompt: str | Messages, settings: ReplySettings) -> Generator[Piece]:
        """Closing it stops the reply. Raises RequestError."""


@contextmanager
def speaker_for(
    model: str | None, url: str | None, api_key: str | None, engine: ModelSettings, *, chats: bool
) -> Iterator[ChatClient]:
    if url is not None:
        for setting in fields(engine):
            if getattr(engine, setting.name) != setting.default and variable_name(setting) not in os.environ:
                raise SettingsError(
                    f"{flag_name(setting.name)} is the server's to set, and cannot go with --url"
                )
        yield _Remote(Client(url, model, api_key))
        return
    with closing(_Local(model or DEFAULT_MODEL, engine, chats)) as local:
        yield local


def with_schema_read(settings: ReplySettings) -> ReplySettings:
    """As a speaker takes them: with the schema's text in place of its file, which may be a pipe."""
    if (setting := settings.json_schema) is None:
        return settings
    try:
        schema = json.loads(setting if setting.lstrip().startswith("{") else Path(setting).read_bytes())
    except (OSError, ValueError) as error:
        raise SettingsError(f"--json-schema must be a JSON object, or a file of one: {error}") from None
    if not isinstance(schema, dict):
        raise SettingsError("--json-schema must be a JSON object, or a file of one")
    return replace(settings, json_schema=json.dumps(schema))


def _sampling(settings: ReplySettings) -> dict[str, Any]:
    """What is not given is left to the model."""
    given = {name: value for name, value in asdict(settings).items() if value not in (None, ())}
    return {name: value for name, value in given.items() if name != "json_schema"}


class _Local:
    def __init__(self, model: str, settings: ModelSettings, chats: bool) -> None:
        from octavo.server.engine.sync_engine import SyncEngine
        from octavo.server.runtime.startup import prepare_runtime
        from octavo.server.settings import EngineSettings

        engine_config = prepare_runtime(model, EngineSettings(**asdict(settings), max_num_seqs=1))
        self.name = engine_config.model.name
        if not engine_config.model.plan.generates:
            raise SettingsError(f"{self.name} makes no text; `octavo serve` offers its embeddings or scores")
        if chats and engine_config.request_builder.chat_format is None:
            raise SettingsError(
                f"{self.name} has no chat template; use `octavo complete`, or --chat-template"
            )
        self._sync_engine = SyncEngine(engine_config.start(progress=True))

    def reply(self, prompt: str | Messages, settings: ReplySettings) -> Generator[Piece]:
        from octavo.server.decoding.grammar.rules import json_rule
        from octavo.server.decoding.sampling.params import SamplingParams
        from octavo.server.text.chat import Chat

        request_builder, params = (
            self._sync_engine.runtime.request_builder,
            SamplingParams(**_sampling(settings)),
        )
        schema = settings.json_schema
        content = None if schema is None else json_rule("--json-schema", json.loads(schema))
        if isinstance(prompt, str):
            request = request_builder.completion([prompt], params, content=content)
        else:
            request = request_builder.chat(Chat(list(prompt)), params, content=content)
        with closing(self._sync_engine.generate([request])) as steps:
            for delta in (delta for _, deltas in steps for delta in deltas):
                yield Piece(delta.text, delta.reasoning, delta.finish_reason)
                if usage := delta.usage:
                    yield Piece(
                        counts=Counts(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
                    )

    def close(self) -> None:
        self._sync_engine.close()


class _Remote:
    def __init__(self, client: Client) -> None:
        self._client, self.name = client, client.model

    def reply(self, prompt: str | Messages, settings: ReplySettings) -> Generator[Piece]:
        route, key = (
            ("/completions", "prompt") if isinstance(prompt, str) else ("/chat/completions", "messages")
        )
        body = {key: prompt, **_sampling(settings)}
        if settings.json_schema is not None:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": json.loads(settings.json_schema)},
            }
        with closing(self._client.stream(route, body)) as chunks, self._client.explained():
            for chunk in chunks:
                for choice in chunk.get("choices", ()):
                    delta = choice.get("delta") or {"content": choice.get("text")}
                    texts = (delta.get(kind) or "" for kind in ("content", "reasoning_content"))
                    yield Piece(next(texts), next(texts), choice.get("finish_reason"))
                if usage := chunk.get("usage"):
                    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                    yield Piece(counts=Counts(usage["prompt_tokens"], cached, usage["completion_tokens"]))
