"""Reduces tensors to a few numbers for each run of the file, to measure ranges and moments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..graph.ops.base import Call, Op, Spec
from ..graph.value import Value
from ..kernels.arrays import Array
from .program import Node, Program, outputs_of


class Gauge(NamedTuple):
    width: int
    read: Callable[[Array], Sequence[Array]]  # From (lanes, elements) to the columns of a row each.


EXTENT = Gauge(2, lambda runs: (runs.min(1), runs.max(1)))


class _Gauging(Op):
    def __init__(self, gauge: Gauge, value: Value, batch: int) -> None:
        self.gauge, self.outputs = gauge, [Spec((batch, gauge.width), value.dtype)]
        self.scratch_per_lane = value.size

    def forward(self, c: Call) -> None:
        c.y[...] = np.column_stack(self.gauge.read(c.x.reshape(len(c.x), -1)))[:, None]


def with_gauges(
    program: Program, kept: int, gauges: Sequence[tuple[Value, Gauge]], batch: int
) -> Program:
    """The first `kept` outputs stay. Behind them, each sample gets the readings of its run."""
    behind, readings = dict[Value, list[Node]](), list[Value]()
    for value, gauge in gauges:
        op = _Gauging(gauge, value, batch)
        node = Node(op, [value], outputs_of(op, [value]), "range", has_gradient=False)
        behind.setdefault(value, []).append(node)
        readings += node.outputs
    # Each stands right behind its producer, so that no tensor stays in memory for its sake.
    nodes = [gauging for value in program.inputs for gauging in behind.get(value, ())]
    for node in program.nodes:
        nodes += [node, *(gauging for value in node.outputs for gauging in behind.get(value, ()))]
    return replace(program, nodes=nodes, outputs=[*program.outputs[:kept], *readings])
