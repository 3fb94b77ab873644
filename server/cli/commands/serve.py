"""octavo serve"""

import ctypes
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

import typer

from octavo.server.cli.logs import logging_as
from octavo.server.cli.options import ModelArgument, ModelFlag, chosen_model, with_settings
from octavo.server.settings import DEFAULT_MODEL, EngineSettings, HttpSettings, ShardSettings

if TYPE_CHECKING:
    from octavo.server.runtime.startup import Runtime

log = logging.getLogger("octavo")

_GIL_SECONDS = 0.001  # how long a thread that is busy with a large request can keep the engine waiting
_PROCESS_COUNTS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")  # MPICH's, Open MPI's, srun's


@with_settings
def serve(
    context: typer.Context,
    model: ModelArgument = DEFAULT_MODEL,
    model_flag: ModelFlag = None,
    *,
    http: HttpSettings,
    engine: EngineSettings,
    shards: ShardSettings,
) -> None:
    """Serve a model through the OpenAI API, and to browsers.

    \b
    Examples:
      octavo serve
      octavo serve HuggingFaceTB/SmolLM2-135M-Instruct --port 9000
      OCTAVO_API_KEY=secret octavo serve model.gguf --host 0.0.0.0
    """
    model = chosen_model(context, model, model_flag)
    with logging_as(http.log_format, http.log_level):
        if shards.tensor_parallel_size * shards.pipeline_parallel_size == 1:
            _warn_if_one_of_many("add --tensor-parallel-size or --pipeline-parallel-size")
            _serve(partial(_start, model, engine), http)
        else:
            _serve_shard(model, http, engine, shards)
    logging.shutdown()
    os._exit(0)  # a step or a template may still be running. Nobody waits for it now, and it may never end.


def _warn_if_one_of_many(remedy: str) -> None:
    """It is not refused, since the launcher may be starting replicas."""
    if any(os.environ.get(name, "1") != "1" for name in _PROCESS_COUNTS):
        log.warning(
            "Each process that this launcher started serves the whole model. To share one among them, %s.",
            remedy,
        )


def _serve_shard(model: str, http: HttpSettings, engine: EngineSettings, settings: ShardSettings) -> None:
    from octavo.model.distributed.sharding import Layout
    from octavo.server.api.transport import sockets
    from octavo.server.cli import ranks

    layout = Layout(settings.tensor_parallel_size, settings.pipeline_parallel_size)
    ranks.check_shardable(engine)
    if not ranks.is_launched():
        _warn_if_one_of_many("give srun --mpi=pmi2")
        with sockets.listening(http.host, http.port):
            pass  # a busy port is one line now, and not a failure of every rank
        ranks.launch(model, engine, layout)
    with ranks.joined(settings.rank_timeout_seconds) as world:
        from octavo.server.runtime import shards

        if world.rank:
            ranks.follow(model, engine, layout, world)
        else:
            start = partial(shards.lead, model, engine, layout, world)
            _serve(start, http, ranks.end_all, ranks.ECHO_SECONDS).engine.backend.close()


def _serve(
    start: Callable[[], "Runtime"],
    http: HttpSettings,
    end: Callable[[int], NoReturn] = os._exit,
    echo_seconds: float = 0,
) -> "Runtime":
    """Until a signal has come, and the requests have drained."""
    from octavo.server.api.transport import sockets

    tls = sockets.tls_context(http)
    sockets.allow_many_connections()
    # Until the server takes it over. A container's first process ignores a signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: end(0))
    # The port comes first, so that a busy one is reported before the model loads.
    with sockets.listening(http.host, http.port) as listeners:
        with _starting():
            runtime = start()
        from octavo.server.api.app import build_app
        from octavo.server.api.service import served_names
        from octavo.server.api.transport.listener import HttpServer
        from octavo.server.cli.banner import banner

        server = HttpServer(build_app(runtime, http), http, tls, echo_seconds)
        url = sockets.local_url(listeners[0], tls=bool(tls))
        if not (http.api_key or sockets.is_loopback(http.host)):
            log.warning(
                "Anyone who can reach %s may use this server. Set --api-key to prevent that.", http.host
            )
        print(banner(runtime, served_names(runtime, http), url, keyed=bool(http.api_key)), flush=True)
        sys.setswitchinterval(_GIL_SECONDS)
        server.run(listeners)
    if runtime.disk is not None:
        runtime.disk.close()
    return runtime


def _start(model: str, settings: EngineSettings) -> "Runtime":
    from octavo.server.runtime.startup import prepare_runtime

    engine_config = prepare_runtime(model, settings)
    with ThreadPoolExecutor(1) as pool:  # compiling and reading weights leave the GIL free for this
        pool.submit(import_module, "octavo.server.api.app")
        return engine_config.start(progress=True)


@contextmanager
def _starting() -> Iterator[None]:
    gc.disable()  # nearly all that starting makes is kept, so searching it again and again only takes time
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        with suppress(AttributeError):  # only glibc has it. It hands back what compiling and packing freed.
            ctypes.CDLL(None).malloc_trim(0)
