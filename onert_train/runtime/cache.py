"""Keeps what the frozen front of the graph computes, so that each sample passes it once."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..compiler.program import Program
from ..data import spill
from ..data.columns import MOST_IN_MEMORY
from ..data.inputs import ArrayFeed
from ..kernels.arrays import Array

_FLOPS_PER_BYTE = 8  # Reading a byte back costs about as much.
# Unrolled time has some for every step. Each may keep a file open, and macOS allows 256 of those.
_MOST_STORES = 100


def _row_bytes(front: Program) -> int:
    return sum(value.nbytes(1) for value in front.outputs)


def is_worth_caching(front: Program, rest: Program, samples: int) -> bool:
    pays = front.flops() > max(_FLOPS_PER_BYTE * _row_bytes(front), rest.flops() // 4)
    return (
        pays and len(front.outputs) <= _MOST_STORES and spill.has_room(_row_bytes(front) * samples)
    )


def resident_bytes(front: Program, samples: int) -> int:
    return 2 * min(MOST_IN_MEMORY, _row_bytes(front) * samples)


class FrontCache:
    def __init__(
        self,
        forms: Sequence[tuple[int, np.dtype[Any]]],
        count: int,
        unit: int,
        compute: Callable[[Array], Sequence[Array]],
    ) -> None:
        """Rows are computed in fixed runs of `unit`, so that no result depends on the order."""
        is_small = count * sum(size * dtype.itemsize for size, dtype in forms) <= MOST_IN_MEMORY
        self._stores = [
            spill.Store((count, size), dtype, most_in_memory=MOST_IN_MEMORY * is_small)
            for size, dtype in forms
        ]
        columns = [store.column for store in self._stores]
        self.feeds = [ArrayFeed(column, column.shape[1:], column.dtype) for column in columns]
        self._count, self._unit, self._compute = count, unit, compute
        self._missing = np.ones(-(-count // unit), bool)
        self._is_complete = False
        self.seconds = 0.0  # Spent on computing.

    def fill(self, rows: Array) -> None:
        if self._is_complete:
            return
        units = np.unique(rows // self._unit)
        for unit in units[self._missing[units]].tolist():
            started = time.perf_counter()
            run = slice(unit * self._unit, min(self._count, (unit + 1) * self._unit))
            results = self._compute(np.arange(run.start, run.stop))
            for store, result in zip(self._stores, results, strict=True):
                store.write(run.start, result)
            self._missing[unit] = False
            self.seconds += time.perf_counter() - started
        self._is_complete = not self._missing.any()
