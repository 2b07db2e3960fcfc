"""The processes that train together: one, or the ranks of an MPI job."""

import importlib
from functools import cache
from types import ModuleType
from typing import Any, TypeVar

from ..errors import SettingsError, import_extra
from ..kernels.arrays import Array, blocks

_Item = TypeVar("_Item")
_MOST_PER_MESSAGE = 1 << 28


class Cluster:
    """A single process."""

    rank, size, on_this_host = 0, 1, 1

    def share(self, rows: Array) -> Array:
        return rows[self.rank :: self.size]

    def sum(self, array: Array) -> None:
        """Replaces the array with its sum over all ranks."""

    def broadcast(self, array: Array) -> None:
        """Replaces the array with rank 0's."""

    def agree(self, item: _Item) -> _Item:
        """Rank 0's item."""
        return item

    def any(self, flag: bool) -> bool:
        return flag

    def abort(self, status: int) -> None:
        """Ends the other ranks, which would otherwise wait for this one forever."""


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
    def __init__(self) -> None:
        self._mpi: Any = _import_mpi()
        self._world = self._mpi.COMM_WORLD
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()
        self.on_this_host = self._world.Split_type(self._mpi.COMM_TYPE_SHARED).Get_size()

    def sum(self, array: Array) -> None:
        for block in blocks(len(array), _MOST_PER_MESSAGE):
            self._world.Allreduce(self._mpi.IN_PLACE, array[block])

    def broadcast(self, array: Array) -> None:
        for block in blocks(len(array), _MOST_PER_MESSAGE):
            self._world.Bcast(array[block])

    def agree(self, item: _Item) -> _Item:
        agreed: _Item = self._world.bcast(item)
        return agreed

    def any(self, flag: bool) -> bool:
        return bool(self._world.allreduce(bool(flag), self._mpi.LOR))

    def abort(self, status: int) -> None:
        if self.size > 1:
            self._world.Abort(status)


@cache
def get_cluster(distributed: bool) -> Cluster:
    return MpiCluster() if distributed else Cluster()
