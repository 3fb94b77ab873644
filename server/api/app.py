"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from octavo import __version__
from octavo.server.api.errors import install_error_handlers
from octavo.server.api.metrics import Metrics
from octavo.server.api.middleware.access import BrowserGuard, KeyGuard
from octavo.server.api.middleware.admission import Admission
from octavo.server.api.routes import page, render, stats, status
from octavo.server.api.routes.openai import responses
from octavo.server.api.service import Service
from octavo.server.api.thread_pools import Workers
from octavo.server.api.trace import Tracing
from octavo.server.engine.async_engine import AsyncEngine
from octavo.server.protocol import pooling, tokenize
from octavo.server.protocol.openai import chat, completions, embeddings
from octavo.server.runtime.startup import Runtime
from octavo.server.settings import HttpSettings


def build_app(runtime: Runtime, settings: HttpSettings) -> FastAPI:
    """The engine's thread runs for the application's lifespan."""
    metrics = Metrics()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async_engine = AsyncEngine(runtime.engine, settings.stall_seconds)
        workers = Workers(async_engine)
        app.state.service = Service(runtime, async_engine, workers, settings)
        metrics.watch(app.state.service)
        try:
            yield
        finally:
            workers.close()
            await async_engine.close()

    # FastAPI's documentation pages would load their scripts from another host.
    app = FastAPI(title="Octavo", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.metrics = metrics
    # From the inside out: a request meets the last of these first.
    install_error_handlers(app)
    app.add_middleware(Admission)
    if settings.api_key:
        app.add_middleware(KeyGuard, settings.api_key)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    app.add_middleware(BrowserGuard, settings)
    app.add_middleware(Tracing, metrics)
    for routes in (completions, chat, responses, render, embeddings, pooling, tokenize, status, stats, page):
        app.include_router(routes.router)
    return app
