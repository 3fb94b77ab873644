"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from octavo import __version__
from octavo.server.api import chat, completions, embeddings, responses, scores, status, tokens
from octavo.server.api.errors import install_error_handlers
from octavo.server.api.service import Service
from octavo.server.engine.bridge import Bridge
from octavo.server.engine.runtime import Runtime
from octavo.server.settings import HttpSettings


def build_app(runtime: Runtime, settings: HttpSettings) -> FastAPI:
    """The engine's thread runs for the application's lifespan."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        bridge = Bridge(runtime.engine)
        app.state.service = Service(runtime, bridge, settings)
        try:
            yield
        finally:
            await bridge.close()

    # FastAPI's documentation pages would load their scripts from another host.
    app = FastAPI(title="Octavo", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None)
    install_error_handlers(app)
    for routes in (completions, chat, responses, embeddings, scores, tokens, status):
        app.include_router(routes.router)
    return app
