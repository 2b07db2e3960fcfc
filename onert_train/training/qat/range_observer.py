"""`RangeObserver`: adapts the ranges of inner quantized activations while the weights change.

A range grows if too many values are clipped, and shrinks if most of it goes unused. The ranges of
the model's outputs are not handled here, but by `ModelDraft`. A `RangeGroup` is a set of tensors
that must share one scale and zero point; its `measured` tensors determine the range.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.activation_ranges import RangeGroup, find_inner_range_groups
from ...compiler.observers import TensorObserver
from ...graph.activation_ranges import implied_activations, quantized_bounds
from ...graph.ir import Graph
from ...graph.ops import get_op_def
from ...graph.ops.activations import RELU_BOUNDS, Bounds
from ...graph.ops.base import ScaleConstraint
from ...graph.storage import scale_and_zero_point
from ...kernels.arrays import Array
from ...random_streams import Subsample
from ...transforms.quantization.requantize import QuantizationOverrides
from ..callbacks.base import Callback, StepResult
from ..run import Run
from ..setup import TrainingSetup
from ..trainer import Trainer

# The fractions of a run at which ranges are updated. After the last one, the weights can settle.
_UPDATE_FRACTIONS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7)
_MIN_RUN_STEPS = 20  # A shorter run keeps its ranges.
_CALIBRATION_SAMPLES = 32

# One end of a range grows by a factor if more than a share of the values is clipped there.
_LIGHT_CLIPPING_SHARE = 2e-3
_LIGHT_CLIPPING_GROWTH = 1.3
_HEAVY_CLIPPING_SHARE = 5e-2
_HEAVY_CLIPPING_GROWTH = 2.0
# An end shrinks only if three bits go unused, since other data may have larger values.
_MIN_USED_SHARE = 1 / 8
_SHRINK_HEADROOM = 2  # The new end is this multiple of the largest value.
_MIN_SHARE_OF_ORIGINAL = 1 / 64
_MIN_RELATIVE_CHANGE = 1 / 16  # A smaller change of a range is not made.


class _EndStatistics(NamedTuple):
    """What was observed at the lower or the upper end of a range."""

    max_magnitude: float  # Of the values on this side of zero.
    clipped_share: float


class RangeObserver(Callback):
    """Measures the activations of a few fixed samples at times, and updates their ranges."""

    def __init__(self, setup: TrainingSetup, seed: int) -> None:
        graph = setup.trainable.graph
        self._original_graph = graph
        self._groups = find_inner_range_groups(
            graph, setup.task.outputs, setup.trainable.parameters
        )
        self._implied_activations = implied_activations(graph) if self._groups else {}
        # Data without some of the classes may lack the large values that those cause.
        self._may_shrink = not (setup.keeps_absent_classes or setup.state.has_added_classes)
        self._samples = setup.training.random_subset(
            _CALIBRATION_SAMPLES, seed + Subsample.RANGE_OBSERVER
        )

    def on_step_end(self, run: Run, step: StepResult) -> None:
        update_steps = (round(fraction * step.total) for fraction in _UPDATE_FRACTIONS)
        if step.total >= _MIN_RUN_STEPS and step.number in update_steps:
            self.update_ranges(run.trainer)

    def update_ranges(self, trainer: Trainer) -> bool:
        """Fit the ranges to the current weights, and return whether any has changed."""
        if not self._groups:
            return False
        observers = {
            index: _make_clipping_observer(quantized_bounds(trainer.graph.tensors[index]))
            for group in self._groups
            for index in group.measured
        }
        statistics = trainer.measure_tensors(self._samples, observers)
        changes: dict[int, tuple[float, int]] = {}
        for group in self._groups:
            if observed := [statistics[index] for index in group.measured if index in statistics]:
                changes.update(self._choose_range(trainer.graph, group, observed))
        trainer.set_quantization({**trainer.quantization, **changes})
        return bool(changes)

    def _choose_range(
        self, graph: Graph, group: RangeGroup, statistics: Sequence[Array]
    ) -> QuantizationOverrides:
        """Return a new scale and zero point for the group's tensors, or nothing to keep theirs."""
        tensor = graph.tensors[group.measured[0]]
        current = quantized_bounds(tensor)
        original = quantized_bounds(self._original_graph.tensors[group.measured[0]])
        limits = self._find_activation_limits(group)
        # 16 bits are fine enough even if few are used.
        may_shrink = self._may_shrink and tensor.dtype.itemsize == 1

        def move_end(end: float, original_end: float, observed: _EndStatistics) -> float:
            magnitude = abs(end) * _choose_growth(observed.clipped_share)
            if may_shrink and observed.max_magnitude < _MIN_USED_SHARE * abs(end):
                smallest = _MIN_SHARE_OF_ORIGINAL * abs(original_end)
                magnitude = max(_SHRINK_HEADROOM * observed.max_magnitude, smallest)
            return float(np.clip(np.sign(end) * magnitude, limits.low, limits.high))

        lower, upper = _summarize_ends(statistics)
        low = move_end(current.low, original.low, lower)
        high = move_end(current.high, original.high, upper)
        change = max(abs(low - current.low), abs(high - current.high))
        if change < _MIN_RELATIVE_CHANGE * (current.high - current.low):
            return {}
        return dict.fromkeys(group.members, scale_and_zero_point(tensor, low, high))

    def _find_activation_limits(self, group: RangeGroup) -> Bounds:
        """Return the widest range that the activation functions of the group's layers can give."""
        bounds = []
        for index in group.measured:
            operation = self._original_graph.producers[index]
            if get_op_def(operation).scale is ScaleConstraint.SAME:
                continue  # It only passes on the range of its input.
            implied = self._implied_activations.get(operation.outputs[0])
            activation = implied or operation.options.get("activation")
            bounds.append(RELU_BOUNDS.get(activation or "", Bounds()))
        if not bounds:
            return Bounds()
        return Bounds(min(bound.low for bound in bounds), max(bound.high for bound in bounds))


def _choose_growth(clipped_share: float) -> float:
    if clipped_share > _HEAVY_CLIPPING_SHARE:
        return _HEAVY_CLIPPING_GROWTH
    if clipped_share > _LIGHT_CLIPPING_SHARE:
        return _LIGHT_CLIPPING_GROWTH
    return 1


def _make_clipping_observer(bounds: Bounds) -> TensorObserver:
    """Return an observer of the minimum, the maximum, and the shares of values at the two ends."""
    low = bounds.low + bounds.step / 2
    high = bounds.high - bounds.step / 2

    def compute_statistics(values: Array) -> Sequence[Array]:
        size = values.shape[1]  # `values` has one flat row for each run of the model.
        return [
            values.min(1, initial=0),
            values.max(1, initial=0),
            np.count_nonzero(values < low, 1) / size,
            np.count_nonzero(values > high, 1) / size,
        ]

    return TensorObserver(4, compute_statistics)


def _summarize_ends(statistics: Sequence[Array]) -> tuple[_EndStatistics, _EndStatistics]:
    """Return the worst case at the lower and at the upper end, over the tensors of a group."""
    minima, maxima, low_shares, high_shares = zip(*(rows.T for rows in statistics), strict=True)

    def summarize(extremes: Sequence[Array], shares: Sequence[Array]) -> _EndStatistics:
        return _EndStatistics(
            max_magnitude=max(float(np.abs(values).max()) for values in extremes),
            clipped_share=max(float(values.mean()) for values in shares),
        )

    return summarize(minima, low_shares), summarize(maxima, high_shares)
