"""A small streaming client for any OpenAI-compatible server, with errors that a user can act on."""

import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any

from octavo.server.errors import RequestError, SettingsError

_TIMEOUT_SECONDS = 3600
_LIST_MODELS_TIMEOUT_SECONDS = 30


class HttpClient:
    """Sends requests for one model to one server."""

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        """With no model named, it takes the first of `text_models`."""
        if not url.startswith(("http://", "https://")):
            raise SettingsError(f"the URL must start with http:// or https://, not {url!r:.80}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SettingsError("--api-key must be printable ASCII")
        self.base_url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._api_key = api_key
        if model is None:
            model = next(iter(self.text_models()), None)
        if model is None:
            raise RequestError(f"{self.base_url} has no model that makes text")
        self.model = model

    def text_models(self) -> list[str]:
        """Lists the server's models that make text, with those that can chat first.

        Only Octavo says what its models can do. Any other server's are all taken to chat.
        """
        with self.translating_errors(), self._open("/models", None, _LIST_MODELS_TIMEOUT_SECONDS) as response:
            tasks = {str(card["id"]): card.get("tasks", ["chat"]) for card in json.load(response)["data"]}
            suited = (name for task in ("chat", "completion") for name in tasks if task in tasks[name])
            unread = (name for name in tasks if not tasks[name])  # by a server that has just started
            return list(dict.fromkeys([*suited, *unread]))

    def check_model(self, name: str) -> None:
        """Raises RequestError unless the server has this model. It may take names that it does not list."""
        if name in self.text_models():
            return
        route = f"/models/{urllib.parse.quote(name)}"
        with self.translating_errors(), self._open(route, None, _LIST_MODELS_TIMEOUT_SECONDS) as response:
            if "chat" not in json.load(response).get("tasks", ["chat"]):
                raise RequestError(f"{name} cannot chat")

    def stream(self, route: str, body: dict[str, Any]) -> Generator[dict[str, Any]]:
        """Posts a request, and yields the chunks of its streamed reply.

        Closing the generator disconnects, which stops the server's work.
        """
        body = {"model": self.model, **body, "stream": True, "stream_options": {"include_usage": True}}
        finished = False
        encoded_body = json.dumps(body).encode()
        with self.translating_errors(), self._open(route, encoded_body, _TIMEOUT_SECONDS) as response:
            for line in response:
                data = line.removeprefix(b"data:")
                if line.startswith(b"data:") and data.strip() != b"[DONE]":
                    chunk = json.loads(data)
                    if chunk.get("error"):
                        raise RequestError(f"{self.base_url} failed in mid-stream: {_error_message(data)}")
                    finished |= any(choice.get("finish_reason") for choice in chunk.get("choices", ()))
                    yield chunk
        if not finished:
            raise RequestError(f"{self.base_url} hung up before the reply's end")

    def _open(self, route: str, body: bytes | None, timeout_seconds: float) -> Any:
        request = urllib.request.Request(self.base_url + route, body, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        return urllib.request.urlopen(request, timeout=timeout_seconds)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turns an HTTP error, a network error or a malformed reply into a RequestError."""
        try:
            yield
        except urllib.error.HTTPError as error:
            with error:
                reason = _error_message(error.read(10_000))
            if error.code == 401 and not self._api_key:
                reason = "it needs a key; give --api-key or set OCTAVO_CLIENT_API_KEY"
            raise RequestError(
                f"{self.base_url} answered {error.code}: {reason}", status=error.code
            ) from None
        except (OSError, HTTPException) as error:
            raise RequestError(f"cannot reach {self.base_url}: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestError(
                f"{self.base_url} does not answer as OpenAI's API does: {error!r:.200}"
            ) from None


def _error_message(body: bytes) -> str:
    """Extracts the message from an error's body, as one short line with no terminal control codes."""
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return "".join(char if char.isprintable() else " " for char in text[:400]).strip()
