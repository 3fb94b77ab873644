"""The ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI
from fastapi.routing import APIRoute
from starlette.middleware.cors import CORSMiddleware

from octavo import __version__
from octavo.server.api.body import respell_errors
from octavo.server.api.errors import install_error_handlers
from octavo.server.api.metrics import Metrics
from octavo.server.api.middleware.access import ApiKeyMiddleware, HostOriginMiddleware
from octavo.server.api.middleware.admission import AdmissionMiddleware
from octavo.server.api.middleware.prefix import OptionalPrefixMiddleware
from octavo.server.api.middleware.tracing import TracingMiddleware
from octavo.server.api.routes import anthropic, page, pooling, render, stats, status, tokenize
from octavo.server.api.routes.openai import chat, completions, embeddings, responses
from octavo.server.api.service import Service
from octavo.server.api.thread_pools import ThreadPools
from octavo.server.protocol.openai.response_store import ResponseStore
from octavo.server.runtime.registry import Registry
from octavo.server.settings import HttpSettings

_ROUTES = (
    completions,
    chat,
    responses,
    anthropic,
    render,
    embeddings,
    pooling,
    tokenize,
    status,
    stats,
    page,
)
_PUBLIC_PATHS = page.PAGE_PATHS | {"/health"}  # these need no API key
_EXPIRY_INTERVAL_SECONDS = 60


def build_app(registry: Registry, settings: HttpSettings) -> FastAPI:
    """Assembles the middleware and the routes. The engines' threads run for the application's lifespan."""
    metrics = Metrics(by_model=registry.has_several)
    response_store = ResponseStore(settings.response_store_bytes, settings.response_store_seconds)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with registry.running(settings.stall_seconds):
            thread_pools = ThreadPools(registry)
            app.state.service = Service(registry, thread_pools, settings)
            metrics.watch(app.state.service)
            interval = min(settings.response_store_seconds, _EXPIRY_INTERVAL_SECONDS)
            expiring = asyncio.create_task(_keep_expiring(response_store, interval))
            try:
                yield
            finally:
                expiring.cancel()
                thread_pools.close()

    # FastAPI's documentation pages would load their scripts from another host.
    app = FastAPI(title="Octavo", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.metrics = metrics
    app.state.response_store = response_store
    # Middleware is added from the inside out, so a request meets the last of these first.
    install_error_handlers(app)
    app.add_middleware(AdmissionMiddleware)
    if settings.api_key:
        app.add_middleware(ApiKeyMiddleware, settings.api_key, _PUBLIC_PATHS)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id", "Request-Id"],
        )
    app.add_middleware(HostOriginMiddleware, settings)
    app.add_middleware(TracingMiddleware, metrics)
    paths = [
        route.path for module in _ROUTES for route in module.router.routes if isinstance(route, APIRoute)
    ]
    app.add_middleware(OptionalPrefixMiddleware, paths)
    for module in _ROUTES:
        app.include_router(module.router, dependencies=[Depends(respell_errors)])
    return app


async def _keep_expiring(response_store: ResponseStore, interval: float) -> None:
    """Drops old conversations from memory even if no request comes."""
    while True:
        await asyncio.sleep(interval)
        response_store.drop_expired()
