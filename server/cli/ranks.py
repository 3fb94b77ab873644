"""Starts the MPI ranks of a sharded server, and makes sure that they all exit together."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from octavo.model.distributed.sharding import Layout, check_layout
from octavo.model.errors import BackendLost
from octavo.model.loader import load_model
from octavo.server.errors import SettingsError
from octavo.server.settings import EngineSettings

if TYPE_CHECKING:
    from octavo.model.distributed.mpi import Ranks

log = logging.getLogger("octavo")

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")  # MPICH's, Slurm's and Open MPI's
_INSTALL_HINT = "install Octavo with its mpi extra: pip install '.[mpi]'"
_GRACE_SECONDS = 1  # for open requests to get their errors
# systemd signals every process, and the launcher passes its own on, so rank 0 gets one signal several times.
DUPLICATE_SIGNAL_SECONDS = 1


def check_shardable(settings: EngineSettings) -> None:
    if settings.backend == "webgpu":
        raise SettingsError("--backend webgpu cannot be sharded")
    if find_spec("mpi4py") is None:
        raise SettingsError(f"shards need mpi4py; {_INSTALL_HINT}")


def is_launched() -> bool:
    """Says whether an MPI launcher has started this process as a rank."""
    return any(name in os.environ for name in _RANK_VARIABLES)


def launch(name: str, settings: EngineSettings, layout: Layout) -> NoReturn:
    """Becomes `mpiexec`, which runs this same command as each rank and passes signals on to them."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        raise SettingsError(f"there is no mpiexec beside Python or on PATH; {_INSTALL_HINT}")
    # Loading the model here means that it is downloaded once, with a progress bar, and an error shows once.
    model = load_model(
        name, settings.quantization, settings.tokenizer, revision=settings.revision, lora=settings.lora
    )
    check_layout(model.plan, layout)
    options = []
    shell = []
    if b"HYDRA" in subprocess.run([mpiexec, "--version"], capture_output=True, check=False).stdout:
        # Otherwise one rank's death kills the others before they can tell their clients. A death by
        # signal does so even then, unless a shell turns it into an exit status.
        shell = ["sh", "-c", 'trap : INT TERM USR1; "$@"; exit $?', "octavo"]
        options = ["-disable-auto-cleanup", "-launcher", "fork", "-hosts", "localhost"]
        os.environ.setdefault("UCX_TLS", "self,sm")  # shared memory only, so that ranks open no ports
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # mpiexec reads its input, which stops a background job
    command = [sys.executable, "-P", "-m", "octavo", *sys.argv[1:]]
    os.execv(mpiexec, [mpiexec, *options, "-n", str(layout.size), *shell, *command])


@contextmanager
def join_world(timeout_seconds: int) -> Iterator["Ranks"]:
    """Connects this process to the other ranks. If it fails, or one of them is lost, they all exit."""
    os.environ["MPI4PY_RC_FINALIZE"] = "0"  # at exit it would wait for ranks that may be gone
    try:
        from octavo.model.distributed.mpi import Ranks
    except (ImportError, RuntimeError) as error:
        raise SettingsError(
            f"cannot load an MPI library ({str(error).splitlines()[0]}); {_INSTALL_HINT}"
        ) from None

    ranks = Ranks(timeout_seconds, _abort_on_lost_rank)
    # MPICH's mpiexec sends SIGUSR1 when a rank dies.
    signal.signal(signal.SIGUSR1, lambda *_: ranks.lose("Another rank has died."))
    try:
        yield ranks
    except BackendLost:
        time.sleep(10 * _GRACE_SECONDS)  # `_abort_on_lost_rank` is about to end the process
        raise
    except KeyboardInterrupt:
        abort_all(128 + signal.SIGINT)
    except BaseException:
        # An exiting Python drops its handlers, and would die of this signal.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        ranks.fail()
        raise


def run_worker(name: str, settings: EngineSettings, layout: Layout, ranks: "Ranks") -> None:
    """Runs a rank other than 0, until rank 0 tells it to stop.

    It ignores SIGINT and SIGTERM, which reach every rank, since only rank 0 knows when requests have drained.
    """
    from octavo.server.runtime import shards

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with ThreadPoolExecutor(1) as pool:  # the main thread stays free to handle SIGUSR1
        pool.submit(shards.follow, name, settings, layout, ranks).result()


def abort_all(status: int) -> NoReturn:
    """Has the launcher end every rank at once, even one that hangs."""
    from mpi4py import MPI

    threading.Timer(_GRACE_SECONDS, os._exit, [status]).start()  # in case the launcher is gone too
    if not MPI.Is_finalized():
        MPI.COMM_WORLD.Abort(status)
    os._exit(status)


def _abort_on_lost_rank(cause: str) -> None:
    log.error("%s This process exits, so that all can be restarted.", cause)
    time.sleep(_GRACE_SECONDS)
    abort_all(1)
