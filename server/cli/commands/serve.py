"""`octavo serve`: loads models and runs the HTTP server, in one process or as a rank of a sharded one."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from octavo.server.cli.config_file import ConfigFile
from octavo.server.cli.logs import logging_as
from octavo.server.cli.options import ModelFlag, chosen_models, with_settings
from octavo.server.errors import SettingsError
from octavo.server.settings import (
    DEFAULT_MODEL,
    EngineSettings,
    HttpSettings,
    ModelSpec,
    RegistrySettings,
    ShardSettings,
)

if TYPE_CHECKING:
    from octavo.server.runtime.registry import Registry

log = logging.getLogger("octavo")

# How long a thread that is busy with a large request can hold the GIL, and so keep the engine waiting.
_SWITCH_INTERVAL_SECONDS = 0.001
# The number of processes that a launcher has started, as set by MPICH, Open MPI and srun.
_WORLD_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_MODELS_HELP = f"Hugging Face names, folders or model files. Default: {DEFAULT_MODEL}."


@with_settings
def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", envvar="OCTAVO_MODEL", show_default=False, help=_MODELS_HELP),
    ] = None,
    model_flag: ModelFlag = None,
    *,
    config: ConfigFile,
    http: HttpSettings,
    engine: EngineSettings,
    registry: RegistrySettings,
    shards: ShardSettings,
) -> None:
    """Serve models through the OpenAI API, and to browsers.

    \b
    Examples:
      octavo serve
      octavo serve HuggingFaceTB/SmolLM2-135M-Instruct --port 9000
      octavo serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2
      octavo serve --on-demand --idle-seconds 300
      octavo serve --config octavo.toml
      OCTAVO_API_KEY=secret octavo serve model.gguf --host 0.0.0.0
    """
    from octavo.server.runtime.registry.specs import model_specs

    sources = chosen_models(context, models or [], model_flag) or config.sources() or registry.default_models
    specs = config.applied_to(model_specs(sources, engine, http.served_model_name))
    with logging_as(http.log_format, http.log_level):
        if shards.tensor_parallel_size * shards.pipeline_parallel_size == 1:
            _warn_if_one_of_many("add --tensor-parallel-size or --pipeline-parallel-size")
            _serve(partial(_start_registry, specs, registry, engine), http)
        elif len(specs) != 1 or registry != RegistrySettings():
            flags = "--on-demand, --models-dir, --idle-seconds or --max-memory-mb"
            raise SettingsError(f"shards serve one model, and cannot be used with another, or with {flags}")
        else:
            _serve_shard(specs[0], http, shards)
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


def _serve_shard(spec: ModelSpec, http: HttpSettings, settings: ShardSettings) -> None:
    """Runs this process as one rank of a sharded server, or becomes the `mpiexec` that starts the ranks.

    Rank 0 serves HTTP, and the others compute the steps that it sends.
    """
    from octavo.model.distributed.sharding import Layout
    from octavo.server.api.transport import sockets
    from octavo.server.cli import ranks

    model = spec.source
    engine = spec.settings
    layout = Layout(settings.tensor_parallel_size, settings.pipeline_parallel_size)
    ranks.check_shardable(engine)
    if not ranks.is_launched():
        _warn_if_one_of_many("give srun --mpi=pmi2")
        with sockets.listening(http.host, http.port):
            pass  # so that a busy port is reported once, and not as a failure of every rank
        ranks.launch(model, engine, layout)
    with ranks.join_world(settings.rank_timeout_seconds) as world:
        from octavo.server.runtime import shards
        from octavo.server.runtime.registry import Registry

        if world.rank:
            ranks.run_worker(model, engine, layout, world)
        else:

            def lead() -> Registry:
                with _gc_paused():
                    return Registry.of(shards.lead(model, engine, layout, world), spec.names)

            registry = _serve(lead, http, ranks.abort_all, ranks.DUPLICATE_SIGNAL_SECONDS)
            for runtime in registry.runtimes():
                runtime.engine.backend.close()


def _serve(
    start: Callable[[], "Registry"],
    http: HttpSettings,
    exit_now: Callable[[int], NoReturn] = os._exit,
    duplicate_signal_seconds: float = 0,
) -> "Registry":
    """Starts the models and serves them, until a signal has come and the running requests have drained."""
    from octavo.server.api.transport import sockets

    tls = sockets.tls_context(http)
    sockets.allow_many_connections()
    # A container's first process ignores a signal that it does not handle. So this handler stands in until
    # the server installs its own.
    signal.signal(signal.SIGTERM, lambda *_: exit_now(0))
    # The port comes first, so that a busy one is reported before the model loads.
    with sockets.listening(http.host, http.port) as listeners:
        registry = start()
        from octavo.server.api.app import build_app
        from octavo.server.api.transport.listener import HttpServer
        from octavo.server.cli.banner import banner

        server = HttpServer(build_app(registry, http), http, tls, duplicate_signal_seconds)
        url = sockets.local_url(listeners[0], tls=bool(tls))
        if not (http.api_key or sockets.is_loopback(http.host)):
            log.warning(
                "Anyone who can reach %s may use this server. Set --api-key to prevent that.", http.host
            )
        print(banner(registry, url, needs_api_key=bool(http.api_key)), flush=True)
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        server.run(listeners)
    for runtime in registry.runtimes():
        if runtime.disk is not None:
            runtime.disk.close()
    return registry


def _start_registry(
    specs: list[ModelSpec], settings: RegistrySettings, defaults: EngineSettings
) -> "Registry":
    """Loads the listed models and imports the web framework, side by side if the one model is to stay."""
    from octavo.server.runtime.registry import start_registry
    from octavo.server.runtime.registry.heap import limit_kept_memory, trim_heap

    import_app = partial(import_module, "octavo.server.api.app")
    if len(specs) == 1 and not settings.loads_on_demand and settings.idle_seconds is None:
        with _gc_paused(), ThreadPoolExecutor(1) as pool:
            on_sized = partial(pool.submit, import_app)
            return start_registry(specs, settings, defaults, progress=True, on_sized=on_sized)
    limit_kept_memory()
    # The collector never frees what it has frozen, so a model that may be unloaded comes afterwards.
    with _gc_paused():
        import_app()
    registry = start_registry(specs, settings, defaults, progress=True)
    trim_heap()
    return registry


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector during start-up, since nearly all that is made then stays alive."""
    from octavo.server.runtime.registry.heap import trim_heap

    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        trim_heap()  # of what compiling and repacking have freed
