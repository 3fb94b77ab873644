"""Lets a client leave /v1 out of its base URL."""

from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

_PREFIX = "/v1"


class OptionalPrefixMiddleware:
    """Adds /v1 to a path that lacks it. It comes first, so keys, limits, metrics and the log see one path."""

    def __init__(self, app: ASGIApp, route_paths: Collection[str]) -> None:
        self._app = app
        prefixed = (path.removeprefix(_PREFIX) for path in route_paths if path.startswith(f"{_PREFIX}/"))
        # A route that exists both ways, as /rerank does, stays two routes.
        self._segments = set(map(_first_segment, prefixed)) - set(map(_first_segment, route_paths))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if _first_segment(path) in self._segments:
                scope = {**scope, "path": scope["path"].removesuffix(path) + _PREFIX + path}
        await self._app(scope, receive, send)


def _first_segment(path: str) -> str:
    return path.removeprefix("/").partition("/")[0]
