"""Step hooks for debugging: a profiler, and a detector of NaN and infinity.

A step is one operator's forward or backward call, not a training step. A hook is called in place of
each one, with a `BoundStep` (the step and its arrays), and must run it.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..kernels.arrays import Array
from .worker import BoundStep


@dataclass(frozen=True, kw_only=True)
class OperatorTime:
    """An operator's time, in seconds of one core, and its FLOPs, summed over the whole run."""

    label: str
    forward_seconds: float
    backward_seconds: float
    forward_flops: float
    backward_flops: float


@dataclass
class _Cost:
    seconds: float = 0.0
    flops: float = 0.0


class Profiler:
    """A step hook that sums the time and FLOPs of each operator. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The cost of the forward and of the backward pass, by label.
        self._costs: defaultdict[str, tuple[_Cost, _Cost]] = defaultdict(lambda: (_Cost(), _Cost()))

    def __call__(self, bound_step: BoundStep) -> None:
        start_time = time.perf_counter()
        bound_step.run()
        seconds = time.perf_counter() - start_time
        step = bound_step.step
        self.add(step.node.label, step.phase == "backward", seconds, step.flops * bound_step.lanes)

    def add(self, label: str, is_backward: bool, seconds: float, flops: int = 0) -> None:
        """Record one measurement. Recomputation counts as part of the forward pass."""
        with self._lock:
            forward, backward = self._costs[label]
            cost = backward if is_backward else forward
            cost.seconds += seconds
            cost.flops += flops

    def results(self) -> list[OperatorTime]:
        """Return the totals, in the order in which the operators first ran."""
        return [
            OperatorTime(
                label=label,
                forward_seconds=forward.seconds,
                backward_seconds=backward.seconds,
                forward_flops=forward.flops,
                backward_flops=backward.flops,
            )
            for label, (forward, backward) in self._costs.items()
        ]


def _are_finite(arrays: Iterable[Array | None]) -> bool:
    return all(np.isfinite(array).all() for array in arrays if array is not None)


class NonFiniteDetector:
    """A step hook that records the first step to output NaN, or infinity from finite inputs.

    Infinity that a step only passes on is not an error: masks and max pooling's padding hold it.
    """

    def __init__(self) -> None:
        self.location: str | None = None

    def __call__(self, bound_step: BoundStep) -> None:
        call = bound_step.call
        is_backward = bound_step.step.phase == "backward"
        operands = (*call.inputs, *call.outputs, *call.dys) if is_backward else call.inputs
        had_finite_operands = _are_finite(operands)
        bound_step.run()
        written = call.dxs if is_backward else call.outputs
        has_nan = any(np.isnan(array).any() for array in written if array is not None)
        has_overflow = had_finite_operands and not _are_finite(written)
        if self.location is None and (has_nan or has_overflow):
            direction = "backward" if is_backward else "forward"
            self.location = f"the {direction} pass of {bound_step.step.node.label}"
