"""Runs an engine on the test's own thread."""

from contextlib import closing

from octavo.server.engine.request import merge
from octavo.server.errors import RequestError
from octavo.server.library.arguments import settings_from
from octavo.server.runtime.registry import start_registry
from octavo.server.runtime.registry.specs import model_specs
from octavo.server.runtime.startup import start_runtime
from octavo.server.settings import EngineSettings, RegistrySettings


def running(model, **settings):
    return closing(start_runtime(str(model), EngineSettings(**settings)))


def registry_of(*models, names=(), **keywords):
    """`keywords` are the engine's and the registry's settings. The back end is numpy by default."""
    settings = settings_from(EngineSettings, {"backend": "numpy"} | keywords)
    specs = model_specs(list(map(str, models)), settings, names)
    return closing(start_registry(specs, settings_from(RegistrySettings, keywords), settings))


def generate(engine, *requests):
    """For each request, its choices or its error."""
    events = {request: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for request, event in engine.step():
            events[request].append(event)
    return [each[-1] if isinstance(each[-1], RequestError) else merge(each) for each in events.values()]
