"""Two ways to watch the steps of a run: timing them, and finding where numbers go wrong."""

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
    """Seconds of one core, and FLOPs, over the whole run."""

    label: str
    forward_seconds: float
    backward_seconds: float
    forward_flops: float
    backward_flops: float


class Profiler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * 4)

    def __call__(self, bound: BoundStep) -> None:
        started = time.perf_counter()
        bound.run()
        seconds, step = time.perf_counter() - started, bound.step
        self.add(step.node.label, step.phase == "backward", seconds, step.flops * bound.lanes)

    def add(self, label: str, is_backward: bool, seconds: float, flops: int = 0) -> None:
        with self._lock:
            self._totals[label][is_backward] += seconds
            self._totals[label][2 + is_backward] += flops

    def results(self) -> list[OperatorTime]:
        return [
            OperatorTime(
                label=label,
                forward_seconds=a,
                backward_seconds=b,
                forward_flops=c,
                backward_flops=d,
            )
            for label, (a, b, c, d) in self._totals.items()
        ]


def _are_finite(arrays: Iterable[Array | None]) -> bool:
    return all(np.isfinite(array).all() for array in arrays if array is not None)


class FaultFinder:
    """Notes the first step that makes NaN, or infinity out of finite numbers.

    Infinity that is only passed on is no fault: masks and the padding of max pools hold it.
    """

    def __init__(self) -> None:
        self.found: str | None = None

    def __call__(self, bound: BoundStep) -> None:
        call, is_backward = bound.call, bound.step.phase == "backward"
        read = (*call.inputs, *call.outputs, *call.dys) if is_backward else call.inputs
        was_finite = _are_finite(read)
        bound.run()
        written = [
            array for array in (call.dxs if is_backward else call.outputs) if array is not None
        ]
        has_nan = any(np.isnan(array).any() for array in written)
        if self.found is None and (has_nan or (was_finite and not _are_finite(written))):
            direction = "backward" if is_backward else "forward"
            self.found = f"the {direction} pass of {bound.step.node.label}"
