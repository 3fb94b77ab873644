"""Speaks to an OpenAI-compatible server, and words what goes wrong."""

import json
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any

from octavo.server.errors import RequestError, SettingsError

_TIMEOUT_SECONDS, _LISTING_SECONDS = 3600, 30


class Client:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        """With no model named, it takes the first that the server lists."""
        if not url.startswith(("http://", "https://")):
            raise SettingsError(f"the URL must start with http:// or https://, not {url!r:.80}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SettingsError("--api-key must be printable ASCII")
        self.base, self._api_key = url.rstrip("/").removesuffix("/v1") + "/v1", api_key
        if model is None:
            with self.explained(), self._open("/models", None, _LISTING_SECONDS) as response:
                model = json.load(response)["data"][0]["id"]
        self.model = model

    def stream(self, route: str, body: dict[str, Any]) -> Generator[dict[str, Any]]:
        """The reply's chunks. Closing it hangs up, which stops the server's work."""
        body = {"model": self.model, **body, "stream": True, "stream_options": {"include_usage": True}}
        finished = False
        with self.explained(), self._open(route, json.dumps(body).encode(), _TIMEOUT_SECONDS) as response:
            for line in response:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    chunk = json.loads(line[5:])
                    if chunk.get("error"):
                        raise RequestError(f"{self.base} failed in mid-stream: {_message(line[5:])}")
                    finished |= any(choice.get("finish_reason") for choice in chunk.get("choices", ()))
                    yield chunk
        if not finished:
            raise RequestError(f"{self.base} hung up before the reply's end")

    def _open(self, route: str, body: bytes | None, seconds: float) -> Any:
        request = urllib.request.Request(self.base + route, body, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        return urllib.request.urlopen(request, timeout=seconds)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            with error:
                reason = _message(error.read(10_000))
            if error.code == 401 and not self._api_key:
                reason = "it needs a key; give --api-key or set OCTAVO_CLIENT_API_KEY"
            raise RequestError(f"{self.base} answered {error.code}: {reason}", status=error.code) from None
        except (OSError, HTTPException) as error:
            raise RequestError(f"cannot reach {self.base}: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestError(f"{self.base} does not answer as OpenAI's API does: {error!r:.200}") from None


def _message(body: bytes) -> str:
    """On one line, and unable to drive the terminal."""
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return "".join(c if c.isprintable() else " " for c in text[:400]).strip()
