"""Runs a plan's steps on micro-batches, in worker threads."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..compiler.steps import Step
from ..data.source import Feed, Pick
from ..graph.ops.base import Call
from ..graph.value import Value
from ..kernels.arrays import Array, aligned_bytes, aligned_zeros, blocks
from ..kernels.backend import Backend
from .blas import BLAS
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


class Work(NamedTuple):
    plan: Plan
    feeds: Sequence[Feed]  # For the plan's first inputs.
    pick: Pick
    batch: int  # Samples in one run of the file.
    factors: Sequence[Array] = ()  # For its last inputs, with a number per row.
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

    def free_arena(self) -> None:
        self._bound.clear()
        self.memory = aligned_bytes(0)

    def bound(self, plan: Plan, lanes: int) -> _Bound:
        if len(self.memory) < plan.arena.size:
            self.free_arena()  # Before the new one is made.
            self.memory = aligned_bytes(plan.arena.size)
        by_lanes = self._bound.setdefault(plan, {})
        if lanes not in by_lanes:
            by_lanes[lanes] = self._bind(plan, lanes)
        return by_lanes[lanes]

    def run(self, work: Work, part: slice, results: Sequence[Array]) -> None:
        rows, batch = work.pick.rows[part], work.batch
        count, lanes = len(rows), -(-len(rows) // batch)
        if count < lanes * batch:  # Real samples fill up, since zeros could give NaN.
            rows = np.resize(rows, lanes * batch)
        (inputs, steps, outputs), pick = self.bound(work.plan, lanes), Pick(rows, *work.pick[1:])
        for feed, array in zip(work.feeds, inputs, strict=False):
            if array.shape[1:2] == (batch,):
                feed.fill(pick, array.reshape(len(rows), *array.shape[2:]))
            else:
                feed.fill(pick._replace(rows=rows[::batch]), array)
        for factors, array in zip(work.factors, inputs[len(work.feeds) :], strict=True):
            flat = array.reshape(-1)
            flat[:count], flat[count:] = factors[part], 0
        if work.around:
            for step in steps:
                work.around(step)
        else:
            for step in steps:
                step.run()
        for result, array in zip(results, outputs, strict=True):
            result[part] = array.reshape(-1, result.shape[1])[:count]


def _lane(array: Array | None, lane: int | None) -> Array | None:
    return array if array is None or lane is None or len(array) == 1 else array[lane : lane + 1]


class Engine:
    """Micro-batches go to the workers in a fixed pattern, so that sums keep their order.

    As a context manager, which may be nested, it limits threads and silences NumPy's warnings.
    """

    def __init__(
        self, backend: Backend, threads: int, slices: Mapping[int, slice], dtype: np.dtype[Any]
    ) -> None:
        self._backend = backend
        self._workers = [Worker(backend, slices, dtype) for _ in range(threads)]
        self.gradient_bytes = self._workers[0].gradient.nbytes
        self._pools: dict[int, ThreadPoolExecutor] = {}  # By process: a fork has no threads.
        self._used = 1  # Workers whose gradients may hold something.
        self._depth, self._limits = 0, ExitStack()

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._limits.enter_context(BLAS)
            self._limits.enter_context(np.errstate(all="ignore"))

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._backend.set_team(1)
            self._limits.close()

    def _parallel(self, plan: Plan, call: Callable[[int], None], count: int) -> None:
        """Calls `call(0)` up to `call(count - 1)` at the same time."""
        if not self._depth:
            with self:
                return self._parallel(plan, call, count)
        BLAS.use(plan.team if self._backend.name == "numpy" and plan.workers == 1 else 1)
        self._backend.set_team(plan.team)
        if count == 1:
            return call(0)
        futures = [self._pool().submit(self._in_thread, plan, call, i) for i in range(1, count)]
        try:
            call(0)
        finally:
            wait(futures)
        for future in futures:
            future.result()
        return None

    def _in_thread(self, plan: Plan, call: Callable[[int], None], index: int) -> None:
        self._backend.set_team(plan.team)
        with np.errstate(all="ignore"):
            call(index)

    def _pool(self) -> ThreadPoolExecutor:
        if os.getpid() not in self._pools:
            self._pools[os.getpid()] = ThreadPoolExecutor(len(self._workers) - 1, "onert-train")
        return self._pools[os.getpid()]

    def run(self, work: Work) -> list[Array]:
        """Returns each output as (rows, elements), in memory of its own."""
        plan, count, batch = work.plan, len(work.pick.rows), work.batch
        results = [np.empty((count, v.size // batch), v.dtype) for v in plan.schedule.outputs]
        lanes = min(plan.lanes, -(-count // (batch * plan.workers)))
        parts = list(blocks(count, max(1, lanes) * batch))
        workers = min(plan.workers, len(parts))
        if plan.schedule.gradient_flow:
            self._used = max(self._used, workers)

        def share(index: int) -> None:
            for part in parts[index :: plan.workers]:
                self._workers[index].run(work, part, results)

        self._parallel(plan, share, workers)
        return results

    def sum_gradients(self, plan: Plan) -> Array:
        """Moves all into the first worker's."""
        total, *others = (worker.gradient for worker in self._workers[: self._used])
        self._used = 1

        def drain(part: slice) -> None:
            for other in others:
                self._backend.drain(total[part], other[part])

        if others:
            self.each_slice(plan, len(total), drain)
        return total

    def free_arenas(self) -> None:
        for worker in self._workers:
            worker.free_arena()

    def clear_gradients(self) -> None:
        for worker in self._workers[: self._used]:
            worker.gradient.fill(0)

    def each_slice(self, plan: Plan, size: int, work: Callable[[slice], None]) -> None:
        if pieces := _pieces(size, plan.workers):
            self._parallel(plan, lambda index: work(pieces[index]), len(pieces))


@lru_cache
def _pieces(size: int, workers: int) -> list[slice]:
    return list(blocks(size, max(1 << 18, -(-size // (16 * workers)) * 16)))
