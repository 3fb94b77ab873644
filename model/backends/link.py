"""What a back end needs of the other ranks, to run a shard's collective ops."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types import Floats


class MpiSlot:
    """Indices into `Link.native`, by which emitted code calls MPI: three functions, two handles, a flag."""

    ISEND, IRECV, TEST, COMMUNICATOR, FLOAT = range(5)
    BROKEN = 5  # set by either side once a rank is lost, after which no transfer waits


ROWS_TAG = 0  # the MPI tag of collective ops' messages


class Link(Protocol):
    """One rank's connection to the others."""

    rank: int
    native: NDArray[np.int64]

    def transfer(self, sends: Mapping[int, Floats], receives: Mapping[int, Floats]) -> None:
        """Sends and receives contiguous arrays, keyed by rank, all at once. Raises BackendLost."""
