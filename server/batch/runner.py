"""Answers a batch's lines by calling the HTTP application in this process, so as a server would."""

import asyncio
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import pydantic_core

from octavo.server.api.app import build_app
from octavo.server.batch.lines import Line, in_prefix_order
from octavo.server.batch.results import Reply, ResultFile
from octavo.server.progress import ProgressCallback
from octavo.server.runtime.registry import Registry
from octavo.server.settings import HttpSettings

# These limits guard a server against its clients, and here there are none.
_UNLIMITED = HttpSettings(
    max_body_bytes=2**32,
    max_json_depth=200,
    max_json_values=10**9,
    max_reply_logprobs=10**10,
    max_reply_bytes=10**12,
    max_waiting_requests=10**6,
    response_store_bytes=0,
    stall_seconds=86400,
)
_BUSY_SECONDS = 1  # how long a line waits after a 429, as when many slow grammars are being compiled


async def answer_lines(
    registry: Registry, lines: Sequence[Line], results: ResultFile, at_once: int, report: ProgressCallback
) -> None:
    """Adds a result for each line that has none. Raises RequestError if an engine fails for good."""
    app = build_app(registry, _UNLIMITED)

    async def work_through(queue: Iterator[Line]) -> None:
        for line in queue:
            if line.error is not None:
                results.add_refusal(line, line.error)
            else:
                while (reply := await _post(app, line)).status == 429:
                    await asyncio.sleep(_BUSY_SECONDS)
                if reply.status >= 500 and (fault := registry.fault):  # which is no fault of the line's
                    raise fault
                results.add_reply(line, reply)
            report(len(results), len(lines))

    report(len(results), len(lines))
    queue = iter(in_prefix_order([line for line in lines if line not in results]))
    async with app.router.lifespan_context(app):
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(at_once):
                    workers.create_task(work_through(queue))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


async def _post(app: Any, line: Line) -> Reply:
    """Sends one request to an ASGI application, as a client that never leaves."""
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": line.body})
    outgoing: list[MutableMapping[str, Any]] = []

    async def send(message: MutableMapping[str, Any]) -> None:
        outgoing.append(message)

    scope = {"type": "http", "method": "POST", "path": line.url, "query_string": b"", "headers": []}
    await app(scope, incoming.get, send)
    start, *parts = outgoing
    body = pydantic_core.from_json(b"".join(part["body"] for part in parts))
    return Reply(start["status"], dict(start["headers"])[b"x-request-id"].decode(), body)
