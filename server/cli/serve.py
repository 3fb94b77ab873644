"""octavo serve"""

from contextlib import closing

from octavo.server.cli.options import ModelArgument, with_settings
from octavo.server.settings import DEFAULT_MODEL, EngineSettings, HttpSettings


@with_settings
def serve(model: ModelArgument = DEFAULT_MODEL, *, http: HttpSettings, engine: EngineSettings) -> None:
    """Serve a model through the OpenAI API."""
    from octavo.server.api.app import build_app
    from octavo.server.api.listener import HttpServer, listen, local_url
    from octavo.server.api.service import served_names
    from octavo.server.cli.banner import banner
    from octavo.server.engine.runtime import start_runtime

    # The port comes first, so that a busy one is reported before the model loads.
    with listen(http.host, http.port) as listener, closing(start_runtime(model, engine)) as runtime:
        print(banner(runtime, served_names(runtime, http), local_url(listener)), flush=True)
        HttpServer(build_app(runtime, http), http).run([listener])
