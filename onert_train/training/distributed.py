"""Data-parallel training: the processes of an MPI run, or a single process.

Each process (rank) holds the whole model and computes the gradient of its share of a batch. An
all-reduce sums the gradients, so every rank makes the same update.

Goyal et al. 2017, "Accurate, Large Minibatch SGD: Training ImageNet in 1 Hour".
"""

import importlib
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

from ..errors import SettingsError, import_extra
from ..kernels.arrays import Array, blocks

_T = TypeVar("_T")
_MAX_ELEMENTS_PER_MESSAGE = 1 << 28  # MPI counts are 32-bit integers.


class Cluster:
    """The collective operations of the ranks that train together. All ranks must call each one.

    This class is the trivial case of one process. `MpiCluster` overrides the methods that
    communicate.
    """

    rank = 0
    size = 1  # The number of ranks.
    local_size = 1  # The number of ranks on this host.

    def take_share(self, rows: Array) -> Array:
        """Return the rows that this rank processes."""
        return rows[self.rank :: self.size]

    def all_reduce(self, array: Array) -> None:
        """Overwrite the array with its sum over all ranks."""

    def broadcast(self, array: Array) -> None:
        """Overwrite the array with that of rank 0."""

    def broadcast_object(self, value: _T) -> _T:
        """Return the value that rank 0 passed."""
        return value

    def gather_objects(self, value: _T) -> list[_T]:
        """Return the values of all ranks, in their order."""
        return [value]

    def any(self, flag: bool) -> bool:
        """Return whether any rank passed True."""
        return flag

    def abort(self, status: int) -> None:
        """End all ranks from this one alone. They would otherwise wait for it forever."""


def _import_mpi() -> ModuleType:
    import_extra("mpi4py", "mpi", "--distributed")
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise SettingsError(
            f"--distributed needs an MPI library, and mpi4py finds none ({reason}). "
            "Install your system's, or run: pip install mpich"
        ) from None


class MpiCluster(Cluster):
    """The ranks of MPI's world communicator."""

    def __init__(self) -> None:
        self._mpi: Any = _import_mpi()
        self._world = self._mpi.COMM_WORLD
        self.rank = self._world.Get_rank()
        self.size = self._world.Get_size()
        self.local_size = self._world.Split_type(self._mpi.COMM_TYPE_SHARED).Get_size()

    def all_reduce(self, array: Array) -> None:
        for block in blocks(len(array), _MAX_ELEMENTS_PER_MESSAGE):
            self._world.Allreduce(self._mpi.IN_PLACE, array[block])

    def broadcast(self, array: Array) -> None:
        for block in blocks(len(array), _MAX_ELEMENTS_PER_MESSAGE):
            self._world.Bcast(array[block])

    def broadcast_object(self, value: _T) -> _T:
        received: _T = self._world.bcast(value)
        return received

    def gather_objects(self, value: _T) -> list[_T]:
        return list(self._world.allgather(value))

    def any(self, flag: bool) -> bool:
        return bool(self._world.allreduce(bool(flag), self._mpi.LOR))

    def abort(self, status: int) -> None:
        if self.size > 1:
            self._world.Abort(status)


@cache
def get_cluster(distributed: bool) -> Cluster:
    """Return this process's cluster. MPI starts on the first call with `distributed`."""
    return MpiCluster() if distributed else Cluster()
