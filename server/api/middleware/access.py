"""Access control: the checks of Host, Origin and the API key."""

import hmac
from hashlib import sha256
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.server.api.errors import error_response
from octavo.server.api.transport.sockets import is_loopback
from octavo.server.errors import RequestError
from octavo.server.settings import HttpSettings


class HostOriginMiddleware:
    """Keeps out web pages, which can send requests to any address that their reader's machine reaches.

    A cross-site request gives itself away by its Origin. A page that points its own name at this machine (DNS
    rebinding) gives itself away by its Host.
    """

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app = app
        self._is_loopback = is_loopback(settings.host)
        self._origins = settings.origins
        self._hosts = {_host_name(name) for name in ("localhost", settings.host, *settings.allowed_host)}
        self._checks_host = "*" not in self._hosts and (self._is_loopback or bool(settings.allowed_host))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        respond = error_response(refusal, scope) if refusal else self._app
        await respond(scope, receive, send)

    def _refusal(self, headers: Headers) -> RequestError | None:
        host = headers.get("host", "").lower()
        if self._checks_host and host and not self._is_allowed_host(_host_name(host)):
            message = (
                f"The host {host!r:.100} is not allowed. Start the server with --allowed-host to add it."
            )
            return RequestError(message, None, "host_not_allowed", 403)
        allowed = {*self._origins, f"http://{host}", f"https://{host}"}
        if "*" in allowed:
            return None
        for origin in headers.getlist("origin"):
            if origin.lower() not in allowed:
                hint = "Start the server with --allowed-origin to add it."
                message = f"Pages from {origin!r:.100} may not use this server."
                return RequestError(message, None, "origin_not_allowed", 403, hint=hint)
        return None

    def _is_allowed_host(self, name: str) -> bool:
        try:
            address = ip_address(name)
        except ValueError:
            return name in self._hosts
        return name in self._hosts or address.is_loopback or address.is_unspecified or not self._is_loopback


class ApiKeyMiddleware:
    """Requires one of the keys, as a bearer token or in x-api-key, on every path but the public ones.

    It puts the digest of the key that it accepted in `scope["octavo.key"]`.
    """

    def __init__(self, app: ASGIApp, keys: tuple[str, ...], public_paths: frozenset[str]) -> None:
        self._app = app
        self._public_paths = public_paths
        # Digests are compared, so that the time of a comparison does not even tell a key's length.
        self._digests = [sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http" and not self._is_public(scope):
            refusal = self._admit(scope)
        respond = error_response(refusal, scope) if refusal else self._app
        await respond(scope, receive, send)

    def _is_public(self, scope: Scope) -> bool:
        return scope["path"].removeprefix(scope.get("root_path", "")) in self._public_paths

    def _admit(self, scope: Scope) -> RequestError | None:
        """Notes in the scope which key the request has, or returns its refusal."""
        keys = _given_keys(Headers(scope=scope))
        if not keys:
            message = (
                "This server needs an API key. "
                "Send it in a header, as Authorization: Bearer KEY or as x-api-key: KEY."
            )
            return RequestError(message, None, "invalid_api_key", 401)
        for key in keys:
            given = sha256(key.encode()).digest()
            # `any` would stop at the first match, and its time would tell which key that was.
            if sum(hmac.compare_digest(given, digest) for digest in self._digests):
                scope["octavo.key"] = given
                return None
        return RequestError("The API key is wrong.", None, "invalid_api_key", 401)


def _given_keys(headers: Headers) -> list[str]:
    """Lists a request's keys. Anthropic's clients may send both headers, with a placeholder in one."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.strip() for key in keys if key.strip()]


def _host_name(host: str) -> str:
    """Strips a host of any port, brackets or final dot."""
    if host.startswith("["):
        return host[1:].partition("]")[0].lower()
    if host.count(":") == 1:  # more would be an IPv6 address
        host = host.partition(":")[0]
    return host.lower().removesuffix(".")
