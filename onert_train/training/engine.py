"""Runs a plan's steps on micro-batches, in worker threads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from threadpoolctl import ThreadpoolController

from ..compiler.steps import Step
from ..data.dataset import Augmentation, Feed
from ..graph.ops.base import Call
from ..graph.value import Value
from ..kernels.arrays import Array, aligned_bytes, aligned_zeros, blocks
from ..kernels.backend import Backend
from .layout import Plan


class BoundStep(NamedTuple):
    step: Step
    call: Call
    run: Callable[[], None]
    lanes: int


class _Bound(NamedTuple):
    inputs: list[Array]
    steps: list[BoundStep]
    outputs: list[Array]


@dataclass(frozen=True)
class Job:
    plan: Plan
    feeds: Sequence[Feed]  # One for each input of the plan but the sample weights, which come last.
    rows: Array
    batch: int  # Samples in one run of the file.
    sample_weight: float = 0.0
    augmentation: Augmentation | None = None
    around: Callable[[BoundStep], None] | None = None  # Runs each step, to time or inspect it.


class Worker:
    """An arena and a flat gradient, and the steps bound to them."""

    def __init__(self, backend: Backend, slices: Mapping[int, slice], dtype: np.dtype[Any]) -> None:
        self.backend, self._slices = backend, slices
        self.gradient = aligned_zeros(max((s.stop for s in slices.values()), default=0), dtype)
        self.memory = aligned_bytes(0)
        self._bound: WeakKeyDictionary[Plan, dict[int, _Bound]] = WeakKeyDictionary()

    def _array(self, value: Value, plan: Plan, lanes: int) -> Array:
        owner, shape = value.owner, value.array_shape(lanes)
        if owner.data is not None:
            return owner.data.reshape(shape)
        if owner.is_parameter_gradient and owner.tensor is not None:
            return self.gradient[self._slices[owner.tensor]][: value.size].reshape(shape)
        return np.ndarray(shape, value.dtype, self.memory, plan.arena.offsets[owner])

    def _bind(self, plan: Plan, lanes: int) -> _Bound:
        def arrays(values: Sequence[Value | None]) -> list[Any]:
            return [None if value is None else self._array(value, plan, lanes) for value in values]

        steps = []
        for step in plan.schedule.steps:
            groups = [arrays(values) for values in (step.inputs, step.outputs, step.dys, step.dxs)]
            for lane in range(lanes) if step.lane_by_lane else [None]:
                call = Call(self.backend, *([_lane(a, lane) for a in group] for group in groups))
                width = lanes if lane is None else 1
                steps.append(BoundStep(step, call, partial(step.run, call), width))
        return _Bound(arrays(plan.schedule.inputs), steps, arrays(plan.schedule.outputs))

    def bound(self, plan: Plan, lanes: int) -> _Bound:
        if len(self.memory) < plan.arena.size:
            self._bound.clear()
            self.memory = aligned_bytes(0)  # Frees the old arena before the new one is made.
            self.memory = aligned_bytes(plan.arena.size)
        by_lanes = self._bound.setdefault(plan, {})
        if lanes not in by_lanes:
            by_lanes[lanes] = self._bind(plan, lanes)
        return by_lanes[lanes]

    def run(self, job: Job, part: slice, results: Sequence[Array]) -> None:
        rows = job.rows[part]
        count, lanes = len(rows), -(-len(rows) // job.batch)
        if count < lanes * job.batch:  # Real samples fill up, since zeros could give NaN.
            rows = np.resize(rows, lanes * job.batch)
        inputs, steps, outputs = self.bound(job.plan, lanes)
        for feed, array in zip(job.feeds, inputs, strict=False):
            if array.shape[1:2] == (job.batch,):
                feed.fill(rows, array.reshape(len(rows), *array.shape[2:]), job.augmentation)
            else:
                feed.fill(rows[:: job.batch], array, job.augmentation)
        if len(inputs) > len(job.feeds):
            weights = inputs[-1].reshape(-1)
            weights[:count], weights[count:] = job.sample_weight, 0
        if job.around:
            for step in steps:
                job.around(step)
        else:
            for step in steps:
                step.run()
        for result, array in zip(results, outputs, strict=True):
            result[part] = array.reshape(-1, result.shape[1])[:count]


def _lane(array: Array | None, lane: int | None) -> Array | None:
    return array if array is None or lane is None or len(array) == 1 else array[lane : lane + 1]


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class Engine:
    """Micro-batches go to the workers in a fixed pattern, so that sums keep their order."""

    def __init__(
        self, backend: Backend, threads: int, slices: Mapping[int, slice], dtype: np.dtype[Any]
    ) -> None:
        self.backend = backend
        self.workers = [Worker(backend, slices, dtype) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(max(1, threads - 1), "onert-train")
        self._blas_threads = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        """Work runs inside this; on leaving, BLAS has its own thread count again."""
        if self._blas_threads:
            yield
            return
        with _blas().limit(limits=1), np.errstate(all="ignore"):
            self._blas_threads = 1
            try:
                yield
            finally:
                self._blas_threads = 0
                self.backend.set_team(1)

    def parallel(self, plan: Plan, work: Callable[[int], None], count: int) -> None:
        """Calls `work(0)` up to `work(count - 1)` at the same time."""
        blas_threads = plan.team if self.backend.name == "numpy" and plan.workers == 1 else 1
        if blas_threads != self._blas_threads:
            _blas().limit(limits=blas_threads)
            self._blas_threads = blas_threads
        self.backend.set_team(plan.team)
        if count <= 1:
            work(0)
            return

        def in_thread(index: int) -> None:
            self.backend.set_team(plan.team)
            with np.errstate(all="ignore"):
                work(index)

        futures = [self._pool.submit(in_thread, index) for index in range(1, count)]
        try:
            work(0)
        finally:
            wait(futures)
        for future in futures:
            future.result()

    def run(self, job: Job) -> list[Array]:
        """Returns each output as (rows, elements), in memory of its own."""
        plan, count = job.plan, len(job.rows)
        results = [np.empty((count, v.size // job.batch), v.dtype) for v in plan.schedule.outputs]
        lanes = min(plan.lanes, -(-count // (job.batch * plan.workers)))
        parts = list(blocks(count, max(1, lanes) * job.batch))

        def work(index: int) -> None:
            for part in parts[index :: plan.workers]:
                self.workers[index].run(job, part, results)

        self.parallel(plan, work, min(plan.workers, len(parts)))
        return results

    def each_slice(self, plan: Plan, size: int, work: Callable[[slice], None]) -> None:
        """Shares the pieces of a flat array among the plan's workers."""
        pieces = list(blocks(size, max(1 << 18, -(-size // (16 * plan.workers)) * 16)))
        if pieces:
            self.parallel(plan, lambda index: work(pieces[index]), len(pieces))
