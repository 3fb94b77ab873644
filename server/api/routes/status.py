"""GET /v1/models, /v1/models/{id}, /health and /metrics"""

from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from octavo.server.api.errors import speaks_anthropic
from octavo.server.api.service import Service, ServiceDep
from octavo.server.errors import RequestError
from octavo.server.protocol.anthropic import models as anthropic_models
from octavo.server.protocol.replies import Json
from octavo.server.runtime.registry.served import ServedModel

router = APIRouter()


@router.get("/v1/models")
@router.get("/v1/models/", include_in_schema=False)
async def list_models(http_request: Request, service: ServiceDep) -> Json:
    """Lists the models, each under every name that it is served as."""
    cards = [
        _model_card(http_request, service, model, name)
        for model in await service.registry.available()
        for name in model.names
    ]
    names = [card["id"] for card in cards]
    page: Json = {"object": "list", "data": cards}
    return page | anthropic_models.page_fields(names) if speaks_anthropic(http_request.scope) else page


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, http_request: Request, service: ServiceDep) -> Json:
    """Returns a model, with its tasks, context length and weight type. That does not load it."""
    model, name = await service.registry.find(name, "chat")
    await service.registry.describe(model)
    return _model_card(http_request, service, model, name)


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(service: ServiceDep) -> Json:
    """Answers 200 while every engine can take requests, and 503 otherwise."""
    if fault := service.registry.fault:
        raise fault
    if service.is_stopping:
        raise RequestError("The server is about to stop.", status=503)
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(http_request: Request) -> Response:
    """Returns the metrics, for Prometheus to scrape."""
    encode, media_type = choose_encoder(http_request.headers.get("accept", ""))
    return Response(encode(http_request.app.state.metrics.registry), media_type=media_type)


def _model_card(http_request: Request, service: Service, model: ServedModel, name: str) -> Json:
    description = model.description
    context = description.context if description else None
    card = {
        "id": name,
        "object": "model",
        "created": service.start_time,
        "owned_by": "octavo",
        "max_model_len": context,
        "weight_type": description.weight_type if description else None,
        "tasks": model.tasks,
        "loaded": model.runtime is not None,
    }
    if speaks_anthropic(http_request.scope):
        return card | anthropic_models.model_fields(name, service.start_time, context)
    return card
