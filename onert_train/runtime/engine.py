"""Runs a plan on micro-batches, in worker threads."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any
from weakref import ref

import numpy as np

from ..data.album import ROWS_AHEAD
from ..kernels.arrays import Array, aligned_zeros, blocks
from ..kernels.backend import Backend
from .blas import BLAS
from .layout import Plan
from .worker import Shared, Work, Worker

SliceWork = Callable[[slice, Array], None]
"""Gets a part of the flat weights and, for the C loops, the marks of all."""

_ALL = slice(None)


class Engine:
    """Micro-batches go to the workers in a fixed pattern, so that sums keep their order.

    As a context manager, which may be nested, it limits threads and silences NumPy's warnings.
    """

    def __init__(
        self, backend: Backend, threads: int, slices: Mapping[int, slice], dtype: np.dtype[Any]
    ) -> None:
        self._backend, self._shared = backend, Shared(backend, slices, dtype)
        self._workers = [Worker(self._shared) for _ in range(threads)]
        self.gradient_bytes, self.marks = self._workers[0].gradient.nbytes, self._shared.marks
        self._pools: dict[int, ThreadPoolExecutor] = {}  # By process: a fork has no threads.
        self._used = 1  # Workers whose gradients may hold something.
        self._prepared_for: Callable[[], Plan | None] = lambda: None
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

    def _parallel(self, team: int, call: Callable[[int], None], count: int) -> None:
        """Calls `call(0)` up to `call(count - 1)` at the same time, each with a team."""
        if not self._depth:
            with self:
                return self._parallel(team, call, count)
        BLAS.use(team if self._backend.name == "numpy" and count == 1 else 1)
        if count == 1:
            self._backend.set_team(team)
            return call(0)
        futures = [self._pool().submit(self._as_member, team, call, i) for i in range(1, count)]
        try:
            self._as_member(team, call, 0)
        finally:
            wait(futures)
            self._backend.end_loans()
        for future in futures:
            future.result()
        return None

    def _as_member(self, team: int, call: Callable[[int], None], index: int) -> None:
        self._backend.set_team(team)
        with np.errstate(all="ignore"):
            call(index)
        self._backend.lend_team()

    def _pool(self) -> ThreadPoolExecutor:
        if os.getpid() not in self._pools:
            self._pools[os.getpid()] = ThreadPoolExecutor(len(self._workers) - 1, "onert-train")
        return self._pools[os.getpid()]

    def _each(self, jobs: Sequence[Callable[[], None]], threads: int) -> None:
        """Runs jobs that need no order. Of several errors, it raises that of the first job."""
        waiting, errors = iter(enumerate(jobs)), dict[int, Exception]()

        def take_jobs(thread: int) -> None:
            for index, job in waiting:
                try:
                    job()
                except Exception as error:
                    errors[index] = error
                    return

        if jobs:
            self._parallel(1, take_jobs, min(threads, len(self._workers), len(jobs)))
        if errors:
            raise errors[min(errors)]

    def run(self, work: Work) -> list[Array]:
        """Returns each output as (rows, elements), in memory of its own."""
        plan, count, batch = work.plan, len(work.pick.rows), work.batch
        results = [np.empty((count, width // batch), dtype) for width, dtype in plan.results]
        lanes = max(1, min(plan.lanes, -(-count // (batch * plan.workers))))
        parts = work.parts or _parts(count, lanes * batch)
        lanes = work.parts[0].stop if work.parts else lanes
        workers = min(plan.workers, len(parts))
        if plan.schedule.gradient_flow and workers > self._used:
            self._used = workers
        if plan.prepared:
            self._parallel(plan.threads, lambda _: self._prepare(plan, lanes), 1)

        def share(wave: Sequence[slice], index: int) -> None:
            for part in wave[index :: plan.workers]:
                self._workers[index].run(work, part, results)

        slow, each_round = (
            [feed for feed in work.feeds if feed.reads_ahead],
            lanes * batch * plan.workers,
        )
        at_once = math.ceil(ROWS_AHEAD / each_round) * plan.workers if slow else len(parts) + 1
        for first in range(0, len(parts), at_once):
            wave = parts[first : first + at_once]
            for feed in slow:
                pick = work.pick.at(slice(wave[0].start, wave[-1].stop))
                self._each(feed.ahead(pick, work.comes_again), plan.readers)
            self._parallel(plan.team, partial(share, wave), min(workers, len(wave)))
        return results

    def make_room(self, plan: Plan) -> None:
        """For its prepared weights. Steps that are bound to a smaller room go with it."""
        if len(self._shared.prepared) < plan.prepared_elements:
            self.free_arenas()
            self._shared.prepared = aligned_zeros(plan.prepared_elements, self._shared.dtype)

    def _prepare(self, plan: Plan, lanes: int) -> None:
        """Once for all micro-batches. What follows from constants stays until another plan runs."""
        self.make_room(plan)
        is_new, self._prepared_for = self._prepared_for() is not plan, lambda: None
        done = set[int]()
        for step, call, _, _ in self._workers[0].bound(plan, lanes).steps:
            is_due = call.prepared is not None and step.phase == "forward"
            is_due = is_due and plan.prepared[step.node].start not in done
            if is_due and (is_new or not step.node.operand(1).is_constant):
                done.add(plan.prepared[step.node].start)
                step.node.op.prepare(call)
        self._prepared_for = ref(plan)

    def sum_gradients(self, plan: Plan) -> Array:
        """Moves all into the first worker's."""
        total, others = self._workers[0].gradient, self._workers[1 : self._used]
        self._used = 1

        def drain(part: slice, marks: Array) -> None:
            for other in others:
                self._backend.drain(total[part], other.gradient[part], marks)

        if others:
            self.each_slice(plan, drain)
        return total

    def free_arenas(self) -> None:
        for worker in self._workers:
            worker.free_arena()
        self._shared.prepared, self._prepared_for = self._shared.prepared[:0].copy(), lambda: None
        self._backend.free_scratch()

    def clear_gradients(self) -> None:
        for worker in self._workers[: self._used]:
            worker.gradient.fill(0)

    def each_slice(self, plan: Plan, work: SliceWork) -> None:
        """The C loops share their work themselves, so they get all weights at once."""
        count, marks = self._shared.weight_count, self.marks.bytes
        if self._backend.name == "native" and count:
            self._backend.set_team(plan.threads if self._depth else 1)
            work(_ALL, marks)
        elif pieces := _pieces(count, plan.workers):
            self._parallel(plan.team, lambda i: work(pieces[i], marks), len(pieces))


@lru_cache
def _parts(count: int, size: int) -> list[slice]:
    return list(blocks(count, size))


@lru_cache
def _pieces(size: int, workers: int) -> list[slice]:
    return list(blocks(size, max(1 << 18, -(-size // (16 * workers)) * 16)))
