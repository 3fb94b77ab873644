"""What a back end needs of the other ranks, to run a shard's collective ops."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from octavo.model.weights.types import Floats


class Native:
    """The words through which emitted code reaches MPI: three functions, two handles and a flag."""

    ISEND, IRECV, TEST, COMMUNICATOR, FLOAT = range(5)
    BROKEN = 5  # set by either side once a rank is lost, after which no transfer waits


ROWS_TAG = 0  # of the messages of collective ops


class Link(Protocol):
    rank: int
    native: NDArray[np.int64]

    def transfer(self, sends: Mapping[int, Floats], receives: Mapping[int, Floats]) -> None:
        """To and from these ranks, all at once. The arrays are contiguous. Raises BackendLost."""
