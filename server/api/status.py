"""GET /v1/models and /health"""

from fastapi import APIRouter

from octavo.server.api.replies import Json
from octavo.server.api.service import Served, Service, served_names
from octavo.server.errors import RequestError

router = APIRouter()


@router.get("/v1/models")
async def list_models(service: Served) -> Json:
    """The model, under each name that it is served as."""
    names = served_names(service.runtime, service.settings)
    return {"object": "list", "data": [_model(service, name) for name in names]}


@router.get("/health")
async def health(service: Served) -> Json:
    """200 while the engine can take requests, and 503 otherwise."""
    if not service.bridge.alive:
        raise RequestError("The engine has stopped. Restart the server.", status=503)
    return {"status": "ok"}


def _model(service: Service, name: str) -> Json:
    context = service.runtime.intake.context
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "octavo",
        "max_model_len": context,
    }
