"""Observers: nodes that reduce an activation to a few statistics, such as its range or moments.

A lane is one inference of the model, on `model_batch_size` samples.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..graph.ops.base import Call, Op, TensorSpec
from ..graph.value import Value
from ..kernels.arrays import Array
from .program import Node, Program, make_outputs


class TensorObserver(NamedTuple):
    """A function that computes statistics of a tensor, separately for each lane.

    `reduce` takes an array of shape (lanes, elements). It returns arrays with one row per lane and
    `num_statistics` columns in total.
    """

    num_statistics: int
    reduce: Callable[[Array], Sequence[Array]]


MIN_MAX_OBSERVER = TensorObserver(2, lambda values: (values.min(1), values.max(1)))
"""Observes the minimum and the maximum."""


def make_moments_observer(channels: int) -> TensorObserver:
    """Return an observer of each channel's mean, and then of its mean square."""

    def compute_moments(values: Array) -> Sequence[Array]:
        x = values.reshape(len(values), -1, channels)  # Lanes, positions, channels.
        return x.mean(1), np.einsum("lpc,lpc->lc", x, x) / x.shape[1]

    return TensorObserver(2 * channels, compute_moments)


class _Observe(Op):
    """Applies an observer, and repeats a lane's statistics for each of the lane's samples."""

    def __init__(self, observer: TensorObserver, value: Value, model_batch_size: int) -> None:
        self.observer = observer
        self.outputs = [TensorSpec((model_batch_size, observer.num_statistics), value.dtype)]
        self.scratch_per_lane = value.size

    def forward(self, c: Call) -> None:
        statistics = self.observer.reduce(c.x.reshape(len(c.x), -1))
        c.y[...] = np.column_stack(statistics)[:, None]


def add_observers(
    program: Program,
    num_kept_outputs: int,
    observers: Sequence[tuple[Value, TensorObserver]],
    model_batch_size: int,
) -> Program:
    """Return a program that gives its first `num_kept_outputs` outputs, then each observer's."""
    observer_nodes: dict[Value, list[Node]] = {}
    statistics: list[Value] = []
    for value, observer in observers:
        op = _Observe(observer, value, model_batch_size)
        node = Node(op, [value], make_outputs(op, [value]), "range", has_gradient=False)
        observer_nodes.setdefault(value, []).append(node)
        statistics += node.outputs
    # An observer runs right after its value's producer, so that it keeps no tensor in memory.
    nodes: list[Node] = []
    for value in program.inputs:
        nodes += observer_nodes.get(value, ())
    for node in program.nodes:
        nodes.append(node)
        for value in node.outputs:
            nodes += observer_nodes.get(value, ())
    return replace(program, nodes=nodes, outputs=[*program.outputs[:num_kept_outputs], *statistics])
