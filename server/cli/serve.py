"""octavo serve"""

import ctypes
import gc
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from octavo.server.cli.logs import logging_as
from octavo.server.cli.options import ModelArgument, with_settings
from octavo.server.settings import DEFAULT_MODEL, EngineSettings, HttpSettings

if TYPE_CHECKING:
    from octavo.server.engine.runtime import Runtime

log = logging.getLogger("octavo")

_GIL_SECONDS = 0.001  # how long a thread that is busy with a large request can keep the engine waiting


@with_settings
def serve(model: ModelArgument = DEFAULT_MODEL, *, http: HttpSettings, engine: EngineSettings) -> None:
    """Serve a model through the OpenAI API, and to browsers.

    \b
    Examples:
      octavo serve
      octavo serve HuggingFaceTB/SmolLM2-135M-Instruct --port 9000
      OCTAVO_API_KEY=secret octavo serve model.gguf --host 0.0.0.0
    """
    from octavo.server.api import sockets

    tls = sockets.tls_context(http)
    sockets.allow_many_connections()
    # Until the server takes it over. A container's first process ignores a signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    # The port comes first, so that a busy one is reported before the model loads.
    with (
        logging_as(http.log_format, http.log_level),
        sockets.listen(http.host, http.port) as listener,
        closing(_start(model, engine)) as runtime,
    ):
        from octavo.server.api.app import build_app
        from octavo.server.api.listener import HttpServer
        from octavo.server.api.service import served_names
        from octavo.server.cli.banner import banner

        server, url = (
            HttpServer(build_app(runtime, http), http, tls),
            sockets.local_url(listener, tls=bool(tls)),
        )
        if not (http.api_key or sockets.is_loopback(http.host)):
            log.warning(
                "Anyone who can reach %s may use this server. Set --api-key to prevent that.", http.host
            )
        print(banner(runtime, served_names(runtime, http), url, keyed=bool(http.api_key)), flush=True)
        sys.setswitchinterval(_GIL_SECONDS)
        server.run([listener])
        # A step or a template may still be running. Nobody waits for it now, and it may never end.
        if runtime.disk is not None:
            runtime.disk.close()
        logging.shutdown()
        os._exit(0)


def _start(model: str, settings: EngineSettings) -> "Runtime":
    gc.disable()  # nearly all that starting makes is kept, so searching it again and again only takes time
    try:
        from octavo.server.engine.runtime import prepare_runtime

        blueprint = prepare_runtime(model, settings)
        with ThreadPoolExecutor(1) as pool:  # compiling and reading weights leave the GIL free for this
            pool.submit(import_module, "octavo.server.api.app")
            return blueprint.start(progress=True)
    finally:
        gc.freeze()
        gc.enable()
        with suppress(AttributeError):  # only glibc has it. It hands back what compiling and packing freed.
            ctypes.CDLL(None).malloc_trim(0)
