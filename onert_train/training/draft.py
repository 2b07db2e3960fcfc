"""A model while it learns: its live weights, and how far its last layers' results have reached."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..edits.dithering import dithered
from ..edits.merging import merge, needs_sketch, with_merged
from ..edits.open_ranges import open_groups, widened
from ..edits.requantize import store
from ..edits.trainable import Trainable
from ..graph.ir import Graph, Quantization
from ..graph.ops.adapters import Factors
from ..kernels.arrays import Array
from ..state import Merged, ModelState
from .weights import Weights


class Draft:
    """It holds no optimizer, executable or data, so a model may keep it until it is next read."""

    def __init__(
        self,
        start: ModelState,
        trainable: Trainable,
        weights: Weights,
        outputs: Sequence[int],
    ) -> None:
        self._start, self._graph, self._weights = start, trainable.graph, weights
        self._groups = open_groups(self._graph, outputs, trainable.parameters)
        self.open_ranges = list(dict.fromkeys(i for g in self._groups for i in g.measured))
        self._reach = dict.fromkeys(self.open_ranges, (0.0, 0.0))
        self._merged: dict[int, Merged] = {}

    def follow(self, graph: Graph) -> None:
        """It differs in the quantizations of inner tensors and weights."""
        self._graph = graph

    @property
    def is_lossy(self) -> bool:
        """Whether the written model can differ from the one that the steps compute with."""
        types = {self._graph.tensors[index].type_name for index in self._weights.slices}
        return bool(self._groups or types - {"float32"})

    def observe(self, results: Sequence[Array]) -> bool:
        """Takes the extents of the tensors with open ranges. Says whether any reached further."""
        before = dict(self._reach)
        for index, result in zip(self.open_ranges, results, strict=True):
            finite, (low, high) = result[np.isfinite(result)], before[index]
            self._reach[index] = finite.min(initial=low), finite.max(initial=high)
        return self._reach != before

    def forget_reach(self) -> None:
        self._reach = dict.fromkeys(self._reach, (0.0, 0.0))

    def state(self, shared: bool = False) -> ModelState:
        """A `shared` one saves a copy of the weights, and holds only until the next update."""
        masters, start = self._weights.masters(shared), self._start
        values = dithered(masters, self._graph, start.file.graph)
        state = replace(start, graph=store(self._graph, values, self._ranges()), masters=masters)
        self.merge(lambda coarse: {})
        return with_merged(state, self._merged) if self._merged else state

    def merge(self, sketch: Callable[[dict[int, Factors]], Mapping[int, Array | None]]) -> None:
        """Merges the late adapters, once for each state of the weights."""
        if self._merged or not (factors := self._weights.late_factors()):
            return
        coarse = {i: own for i, own in factors.items() if needs_sketch(self._graph.tensors[i])}
        for index, found in (sketch(coarse) if coarse else {}).items():
            factors[index] = factors[index]._replace(sketch=found)
        self._merged = merge(self._start, factors)

    def forget_merged(self) -> None:
        self._merged = {}

    def _ranges(self) -> dict[int, Quantization]:
        ranges = {}
        for group in self._groups:
            tensor = self._graph.tensors[group.members[0]]
            values = [v for i in group.measured for v in self._reach[i]]
            quantization = widened(tensor, min(values), max(values))
            if quantization is not tensor.quantization:
                ranges.update(dict.fromkeys(group.members, quantization))
        return ranges
