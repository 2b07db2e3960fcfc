"""Readings of a model's inner tensors on some samples."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..compiler.gauges import Gauge, with_gauges
from ..compiler.program import Program
from ..data.source import Feed, Source
from ..kernels.arrays import Array
from .executable import Executable, Seeds


class _Gauges:
    """A tail. In loops and time steps, a tensor has several values."""

    fields = ()

    def __init__(self, gauges: Mapping[int, Gauge], batch: int) -> None:
        self._gauges, self._batch, self.tensors = gauges, batch, list[int]()

    def attach(self, program: Program, feeds: Sequence[Feed]) -> tuple[Program, Seeds]:
        values = [*program.inputs, *(value for node in program.nodes for value in node.outputs)]
        found = [(v.tensor, v) for v in values if v.varies and v.tensor in self._gauges]
        self.tensors = [tensor or 0 for tensor, _ in found]
        gauges = [(value, self._gauges[tensor or 0]) for tensor, value in found]
        return with_gauges(program, 0, gauges, self._batch).pruned(), {}


def readings(
    executable: Executable, source: Source, gauges: Mapping[int, Gauge]
) -> dict[int, Array]:
    """By tensor, a row for each time that it is computed. Those that never are have none."""
    tail, rows = _Gauges(gauges, executable.batch), dict[int, list[Array]]()
    with executable.limited():
        for pick in executable.picks(source, source.rows):
            for position, result in enumerate(executable.run(source, pick, tail)):
                rows.setdefault(tail.tensors[position], []).append(result)
    return {tensor: np.concatenate(own) for tensor, own in rows.items()}
