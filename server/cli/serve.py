"""octavo serve"""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module
from typing import TYPE_CHECKING

from octavo.server.cli.options import ModelArgument, with_settings
from octavo.server.settings import DEFAULT_MODEL, EngineSettings, HttpSettings

if TYPE_CHECKING:
    from octavo.server.engine.runtime import Runtime


@with_settings
def serve(model: ModelArgument = DEFAULT_MODEL, *, http: HttpSettings, engine: EngineSettings) -> None:
    """Serve a model through the OpenAI API."""
    from octavo.server.api.sockets import listen, local_url

    # The port comes first, so that a busy one is reported before the model loads.
    with listen(http.host, http.port) as listener, closing(_start(model, engine)) as runtime:
        from octavo.server.api.app import build_app
        from octavo.server.api.listener import HttpServer
        from octavo.server.api.service import served_names
        from octavo.server.cli.banner import banner

        server = HttpServer(build_app(runtime, http), http)
        print(banner(runtime, served_names(runtime, http), local_url(listener)), flush=True)
        server.run([listener])


def _start(model: str, settings: EngineSettings) -> "Runtime":
    gc.disable()  # nearly all that starting makes is kept, so searching it again and again only takes time
    try:
        from octavo.server.engine.runtime import prepare_runtime

        blueprint = prepare_runtime(model, settings)
        with ThreadPoolExecutor(1) as pool:  # compiling and reading weights leave the GIL free for this
            pool.submit(import_module, "octavo.server.api.app")
            return blueprint.start()
    finally:
        gc.freeze()
        gc.enable()
