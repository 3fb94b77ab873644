"""`octavo serve`: loads a model and runs the HTTP server, in one process or as a rank of a sharded one."""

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

# How long a thread that is busy with a large request can hold the GIL, and so keep the engine waiting.
_SWITCH_INTERVAL_SECONDS = 0.001
# The number of processes that a launcher has started, as set by MPICH, Open MPI and srun.
_WORLD_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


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
            _serve(partial(_start_runtime, model, engine), http)
        else:
            _serve_shard(model, http, engine, shards)
    logging.shutdown()
    # A step or a template may still be running. Nobody waits for it now, and it may never end.
    os._exit(0)


def _warn_if_one_of_many(remedy: str) -> None:
    """Warns if a launcher has started several unsharded servers. They may be replicas, so it is no error."""
    if any(os.environ.get(name, "1") != "1" for name in _WORLD_SIZE_VARIABLES):
        log.warning(
            "Each process that this launcher started serves the whole model. To share one among them, %s.",
            remedy,
        )


def _serve_shard(model: str, http: HttpSettings, engine: EngineSettings, settings: ShardSettings) -> None:
    """Runs this process as one rank of a sharded server, or becomes the `mpiexec` that starts the ranks.

    Rank 0 serves HTTP, and the others compute the steps that it sends.
    """
    from octavo.model.distributed.sharding import Layout
    from octavo.server.api.transport import sockets
    from octavo.server.cli import ranks

    layout = Layout(settings.tensor_parallel_size, settings.pipeline_parallel_size)
    ranks.check_shardable(engine)
    if not ranks.is_launched():
        _warn_if_one_of_many("give srun --mpi=pmi2")
        with sockets.listening(http.host, http.port):
            pass  # so that a busy port is reported once, and not as a failure of every rank
        ranks.launch(model, engine, layout)
    with ranks.join_world(settings.rank_timeout_seconds) as world:
        from octavo.server.runtime import shards

        if world.rank:
            ranks.run_worker(model, engine, layout, world)
        else:
            start = partial(shards.lead, model, engine, layout, world)
            runtime = _serve(start, http, ranks.abort_all, ranks.DUPLICATE_SIGNAL_SECONDS)
            runtime.engine.backend.close()


def _serve(
    start: Callable[[], "Runtime"],
    http: HttpSettings,
    exit_now: Callable[[int], NoReturn] = os._exit,
    duplicate_signal_seconds: float = 0,
) -> "Runtime":
    """Starts the runtime and serves it, until a signal has come and the running requests have drained."""
    from octavo.server.api.transport import sockets

    tls = sockets.tls_context(http)
    sockets.allow_many_connections()
    # A container's first process ignores a signal that it does not handle. So this handler stands in until
    # the server installs its own.
    signal.signal(signal.SIGTERM, lambda *_: exit_now(0))
    # The port comes first, so that a busy one is reported before the model loads.
    with sockets.listening(http.host, http.port) as listeners:
        with _gc_paused():
            runtime = start()
        from octavo.server.api.app import build_app
        from octavo.server.api.service import served_names
        from octavo.server.api.transport.listener import HttpServer
        from octavo.server.cli.banner import banner

        server = HttpServer(build_app(runtime, http), http, tls, duplicate_signal_seconds)
        url = sockets.local_url(listeners[0], tls=bool(tls))
        if not (http.api_key or sockets.is_loopback(http.host)):
            log.warning(
                "Anyone who can reach %s may use this server. Set --api-key to prevent that.", http.host
            )
        print(banner(runtime, served_names(runtime, http), url, needs_api_key=bool(http.api_key)), flush=True)
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        server.run(listeners)
    if runtime.disk is not None:
        runtime.disk.close()
    return runtime


def _start_runtime(model: str, settings: EngineSettings) -> "Runtime":
    """Loads the model, and meanwhile imports the web framework on another thread."""
    from octavo.server.runtime.startup import prepare_runtime

    engine_config = prepare_runtime(model, settings)
    with ThreadPoolExecutor(1) as pool:  # compiling and reading weights leave the GIL free for this
        pool.submit(import_module, "octavo.server.api.app")
        return engine_config.start(progress=True)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector during start-up, since nearly all that is made then stays alive."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # This returns the memory that compiling and repacking have freed. Only glibc has it.
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
