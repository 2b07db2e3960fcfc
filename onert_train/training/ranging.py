"""Lets the ranges of inner activations follow what the changing weights make of the samples."""

from collections.abc import Sequence

import numpy as np

from ..compiler.gauges import Gauge
from ..data.source import Source
from ..edits.open_ranges import RangeGroup, inner_groups
from ..edits.requantize import Grids
from ..graph.ir import Graph
from ..graph.ops import rule_of
from ..graph.ops.activations import RELU_BOUNDS, Bounds
from ..graph.ops.base import Scale
from ..graph.ranges import implied_activations, quantized_bounds
from ..graph.storage import spanning
from ..kernels.arrays import Array
from .learner import Learner
from .problem import Problem

_MOMENTS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7)  # Of a run. After those it settles.
_SAMPLES, _FEWEST_STEPS = 32, 20
_CLIPPED, _GROWTH = (2e-3, 5e-2), (1.3, 2.0)  # A share of the values at an end, and what it brings.
# It shrinks only where three bits go unused, since other data may reach further than the run's.
_WASTEFUL, _MARGIN, _NARROWEST = 1 / 8, 2, 1 / 64


class Ranging:
    def __init__(self, problem: Problem, learner: Learner, seed: int) -> None:
        self._learner, self._filed = learner, problem.trainable.graph
        self._groups = inner_groups(self._filed, problem.task.outputs, problem.trainable.parameters)
        self._implied = implied_activations(self._filed) if self._groups else {}
        self._samples: Source = problem.training.drawn(_SAMPLES, seed + 2)

    def follow_if_due(self, done: int, total: int) -> None:
        if total >= _FEWEST_STEPS and done in (round(share * total) for share in _MOMENTS):
            self.follow()

    def follow(self) -> bool:
        """Says whether any range has moved."""
        if not self._groups:
            return False
        learner, moved = self._learner, dict[int, tuple[float, int]]()
        tensors = learner.graph.tensors
        gauges = {i: _gauge(quantized_bounds(tensors[i])) for g in self._groups for i in g.measured}
        found = learner.readings(self._samples, gauges)
        for group in self._groups:
            if rows := [found[index] for index in group.measured if index in found]:
                moved |= self._moved(learner.graph, group, rows)
        learner.regrid({**learner.grids, **moved})
        return bool(moved)

    def _moved(self, graph: Graph, group: RangeGroup, rows: Sequence[Array]) -> Grids:
        tensor = graph.tensors[group.measured[0]]
        old, filed = (quantized_bounds(g.tensors[group.measured[0]]) for g in (graph, self._filed))
        held, ends = self._held(group), []
        for side, end in enumerate(old[:2]):
            reach = max(float(np.abs(own[:, side]).max()) for own in rows)
            share = max(float(own[:, 2 + side].mean()) for own in rows)
            size = abs(end) * (1, *_GROWTH)[int(np.searchsorted(_CLIPPED, share))]
            if reach < _WASTEFUL * abs(end) and tensor.dtype.itemsize == 1:
                size = max(_MARGIN * reach, _NARROWEST * abs(filed[side]))
            ends.append(np.clip(np.sign(end) * size, *held[:2]).item())
        low, high = ends
        if max(abs(low - old.low), abs(high - old.high)) < (old.high - old.low) / 16:
            return {}
        return dict.fromkeys(group.members, spanning(tensor, low, high))

    def _held(self, group: RangeGroup) -> Bounds:
        """What the activation functions of the layers that make it let through."""
        makers = (self._filed.producers[index] for index in group.measured)
        choosing = (op for op in makers if rule_of(op).scale is not Scale.KEPT)
        names = (
            self._implied.get(op.outputs[0]) or op.options.get("activation") for op in choosing
        )
        bounds = [RELU_BOUNDS.get(name or "", Bounds()) for name in names] or [Bounds()]
        return Bounds(min(own.low for own in bounds), max(own.high for own in bounds))


def _gauge(bounds: Bounds) -> Gauge:
    """The least and the most, which are not beyond 0, and the share of the values at each end."""
    low, high = bounds.low + bounds.step / 2, bounds.high - bounds.step / 2

    def read(runs: Array) -> Sequence[Array]:
        shares = (np.count_nonzero(own, 1) / runs.shape[1] for own in (runs < low, runs > high))
        return [runs.min(1, initial=0), runs.max(1, initial=0), *shares]

    return Gauge(4, read)
