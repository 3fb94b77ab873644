"""The life of a sharded server's processes: how they are started, and how they all end together."""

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

_LAUNCHERS_SET = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")  # MPICH's, Slurm's and Open MPI's
_INSTALL = "install Octavo with its mpi extra: pip install '.[mpi]'"
_LAST_WORDS_SECONDS = 1  # for open requests to get their errors
# systemd signals every process, and the launcher passes its own on, so rank 0 gets one signal several times.
ECHO_SECONDS = 1


def check_shardable(settings: EngineSettings) -> None:
    if settings.backend == "webgpu":
        raise SettingsError("--backend webgpu cannot be sharded")
    if find_spec("mpi4py") is None:
        raise SettingsError(f"shards need mpi4py; {_INSTALL}")


def is_launched() -> bool:
    return any(name in os.environ for name in _LAUNCHERS_SET)


def launch(name: str, settings: EngineSettings, layout: Layout) -> NoReturn:
    """Becomes `mpiexec`, which runs this same command as each rank and passes signals on to them."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        raise SettingsError(f"there is no mpiexec beside Python or on PATH; {_INSTALL}")
    # Here a download happens once, with its progress bar, and a fault is one line.
    model = load_model(name, settings.quantization, settings.tokenizer, revision=settings.revision)
    check_layout(model.plan, layout)
    options, shell = [], []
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
def joined(silence_seconds: int) -> Iterator["Ranks"]:
    os.environ["MPI4PY_RC_FINALIZE"] = "0"  # at exit it would wait for ranks that may be gone
    try:
        from octavo.model.distributed.mpi import Ranks
    except (ImportError, RuntimeError) as error:
        raise SettingsError(
            f"cannot load an MPI library ({str(error).splitlines()[0]}); {_INSTALL}"
        ) from None

    ranks = Ranks(silence_seconds, _give_up)
    signal.signal(signal.SIGUSR1, lambda *_: ranks.lose("Another rank has died."))  # as MPICH's mpiexec tells
    try:
        yield ranks
    except BackendLost:
        time.sleep(10 * _LAST_WORDS_SECONDS)  # `_give_up` is about to end the process
        raise
    except KeyboardInterrupt:
        end_all(128 + signal.SIGINT)
    except BaseException:
        # An exiting Python drops its handlers, and would die of this signal.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        ranks.fail()
        raise


def follow(name: str, settings: EngineSettings, layout: Layout, ranks: "Ranks") -> None:
    """A signal reaches every rank, and only the first knows when its requests have drained."""
    from octavo.server.runtime import shards

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with ThreadPoolExecutor(1) as pool:  # the main thread stays free to handle SIGUSR1
        pool.submit(shards.follow, name, settings, layout, ranks).result()


def end_all(status: int) -> NoReturn:
    """Has the launcher end every rank at once, even one that hangs."""
    from mpi4py import MPI

    threading.Timer(_LAST_WORDS_SECONDS, os._exit, [status]).start()  # in case the launcher is gone too
    if not MPI.Is_finalized():
        MPI.COMM_WORLD.Abort(status)
    os._exit(status)


def _give_up(cause: str) -> None:
    log.error("%s This process exits, so that all can be restarted.", cause)
    time.sleep(_LAST_WORDS_SECONDS)
    end_all(1)
