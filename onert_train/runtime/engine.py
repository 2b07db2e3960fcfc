"""Runs a plan on a batch: splits it into micro-batches and spreads those over worker threads.

A plan is a compiled model with its micro-batch size and thread counts. A row is a sample's index in
the dataset, and a lane is one run of the model file. A worker runs one micro-batch at a time in its
arena (its memory for activations), with a team of threads that share each kernel call. A feed reads
one input or target of the dataset into arrays.
"""

import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..data.image.cache import PREFETCH_ROWS
from ..kernels.arrays import Array, aligned_zeros, blocks
from ..kernels.backend import Backend
from .blas import BLAS_THREAD_LIMIT
from .planning import Plan
from .worker import BatchJob, SharedWorkerState, Worker

WeightSliceFunction = Callable[[slice, Array], None]
"""Processes one slice of the flat weights. It also gets the `TouchedWeights.flags` of all weights,
with which the C kernels skip the weights that have never had a gradient."""

_ALL_WEIGHTS = slice(None)
_MIN_WEIGHTS_PER_THREAD = 1 << 18
_WEIGHT_SLICE_ALIGNMENT = 16  # Elements.


class Engine:
    """A pool of workers, each of which adds the gradients of its micro-batches to its own array.

    Micro-batches go to the workers in a fixed pattern, so sums keep their order and results are
    reproducible. As a context manager, which may be nested, the engine limits BLAS's threads and
    silences NumPy's floating-point warnings.
    """

    def __init__(
        self,
        backend: Backend,
        threads: int,
        gradient_slices: Mapping[int, slice],
        dtype: np.dtype[Any],
        has_memory_budget: bool = False,
    ) -> None:
        self._backend = backend
        self._kernels_have_threads = backend.has_compiled_kernels
        self._shared = SharedWorkerState(gradient_slices, dtype, has_memory_budget)
        self._workers = [Worker(self._shared) for _ in range(threads)]
        self.gradient_bytes = self._workers[0].gradient.nbytes
        self.touched_weights = self._shared.touched_weights
        # Keyed by process id, because a forked process does not inherit the threads.
        self._thread_pools: dict[int, ThreadPoolExecutor] = {}
        self._num_workers_with_gradients = 1
        self._prepacked_plan: weakref.ref[Plan] | None = None
        self._context_depth = 0
        self._context = ExitStack()

    def __enter__(self) -> None:
        self._context_depth += 1
        if self._context_depth == 1:
            self._context.enter_context(BLAS_THREAD_LIMIT)
            self._context.enter_context(np.errstate(all="ignore"))

    def __exit__(self, *exception: object) -> None:
        self._context_depth -= 1
        if self._context_depth == 0:
            self._backend.set_num_threads(1)
            self._context.close()

    def _run_in_parallel(self, team_size: int, function: Callable[[int], None], count: int) -> None:
        """Call `function(0)` to `function(count - 1)` concurrently, each with a team of threads."""
        if self._context_depth == 0:
            with self:
                self._run_in_parallel(team_size, function, count)
            return
        # NumPy's only team is BLAS's thread pool, which cannot be divided among several workers.
        blas_is_team = not self._kernels_have_threads and count == 1
        BLAS_THREAD_LIMIT.set_threads(team_size if blas_is_team else 1)
        if count == 1:
            self._backend.set_num_threads(team_size)
            function(0)
            return
        futures = [
            self._get_thread_pool().submit(self._run_with_team, team_size, function, index)
            for index in range(1, count)
        ]
        try:
            self._run_with_team(team_size, function, 0)
        finally:
            wait(futures)
            self._backend.reclaim_threads()
        for future in futures:
            future.result()

    def _run_with_team(self, team_size: int, function: Callable[[int], None], index: int) -> None:
        """Call `function(index)`, then lend this thread's team to workers that are still busy."""
        self._backend.set_num_threads(team_size)
        with np.errstate(all="ignore"):
            function(index)
        self._backend.lend_threads()

    def _get_thread_pool(self) -> ThreadPoolExecutor:
        process_id = os.getpid()
        if process_id not in self._thread_pools:
            pool = ThreadPoolExecutor(len(self._workers) - 1, "onert-train")
            self._thread_pools[process_id] = pool
        return self._thread_pools[process_id]

    def _run_unordered(self, functions: Sequence[Callable[[], None]], threads: int) -> None:
        """Call independent functions in parallel. If some fail, raise the first's error."""
        queue = enumerate(functions)
        errors: dict[int, Exception] = {}

        def consume_queue(thread_index: int) -> None:
            for position, function in queue:
                try:
                    function()
                except Exception as error:
                    errors[position] = error
                    return

        if functions:
            self._run_in_parallel(
                1, consume_queue, min(threads, len(self._workers), len(functions))
            )
        if errors:
            raise errors[min(errors)]

    def run(self, job: BatchJob) -> list[Array]:
        """Run the job, and return each output as a new array of shape (rows, elements)."""
        plan = job.plan
        num_rows = len(job.batch_index.rows)
        rows_per_lane = job.model_batch_size
        results = [
            np.empty((num_rows, size // rows_per_lane), dtype) for size, dtype in plan.output_specs
        ]
        if job.micro_batches:
            micro_batches = job.micro_batches
            lanes = micro_batches[0].stop
        else:
            lanes = max(1, min(plan.lanes, -(-num_rows // (rows_per_lane * plan.workers))))
            micro_batches = _split_rows(num_rows, lanes * rows_per_lane)
        num_workers = min(plan.workers, len(micro_batches))
        # `gradient_flow` is empty unless the plan has a backward pass.
        if plan.schedule.gradient_flow and num_workers > self._num_workers_with_gradients:
            self._num_workers_with_gradients = num_workers
        if plan.prepacked_slices:
            self._run_in_parallel(plan.threads, lambda _: self._prepack_weights(plan, lanes), 1)

        def run_worker(wave: Sequence[slice], worker_index: int) -> None:
            for micro_batch in wave[worker_index :: plan.workers]:
                self._workers[worker_index].run(job, micro_batch, results)

        # Slow feeds, such as image files, are prefetched. The micro-batches then run in waves, so
        # that only one wave's samples are in memory.
        slow_feeds = [feed for feed in job.feeds if feed.prefetches]
        if slow_feeds:
            rows_at_a_time = lanes * rows_per_lane * plan.workers
            wave_size = math.ceil(PREFETCH_ROWS / rows_at_a_time) * plan.workers
        else:
            wave_size = max(1, len(micro_batches))
        for start in range(0, len(micro_batches), wave_size):
            wave = micro_batches[start : start + wave_size]
            for feed in slow_feeds:
                wave_rows = job.batch_index.select(slice(wave[0].start, wave[-1].stop))
                self._run_unordered(
                    feed.plan_prefetch(wave_rows, job.revisits_rows), plan.prefetch_threads
                )
            self._run_in_parallel(
                plan.team_size, partial(run_worker, wave), min(num_workers, len(wave))
            )
        return results

    def reserve_prepacked_weights(self, plan: Plan) -> None:
        """Grow the buffer of prepacked weights to what the plan needs."""
        if len(self._shared.prepacked_weights) < plan.prepacked_elements:
            self.free_arenas()  # This also drops the bound steps, which point into the old buffer.
            self._shared.prepacked_weights = aligned_zeros(
                plan.prepacked_elements, self._shared.dtype
            )

    def _prepack_weights(self, plan: Plan, lanes: int) -> None:
        """Put the weights into the kernels' layout, once for all micro-batches of a batch.

        Constant weights stay packed until another plan uses the buffer.
        """
        self.reserve_prepacked_weights(plan)
        has_packed_constants = self._prepacked_plan is not None and self._prepacked_plan() is plan
        self._prepacked_plan = None  # The buffer is invalid if packing is interrupted.
        packed_offsets: set[int] = set()
        for step, call, _, _ in self._workers[0].get_bound_plan(plan, lanes).steps:
            if call.prepared is None or step.phase != "forward":
                continue
            offset = plan.prepacked_slices[step.node].start
            is_current = has_packed_constants and step.node.operand(1).is_constant
            if offset not in packed_offsets and not is_current:
                packed_offsets.add(offset)
                step.node.op.prepare(call)
        self._prepacked_plan = weakref.ref(plan)

    def sum_gradients(self, plan: Plan) -> Array:
        """Add all workers' gradients to the first worker's, zero the others, and return the sum."""
        total = self._workers[0].gradient
        other_workers = self._workers[1 : self._num_workers_with_gradients]
        self._num_workers_with_gradients = 1

        def move_to_total(part: slice, touched: Array) -> None:
            for worker in other_workers:
                self._backend.accumulate_and_clear(total[part], worker.gradient[part], touched)

        if other_workers:
            self.for_each_weight_slice(plan, move_to_total)
        return total

    def free_arenas(self) -> None:
        """Free the arenas, the prepacked weights and the kernels' scratch memory."""
        for worker in self._workers:
            worker.free_arena()
        self._shared.prepacked_weights = aligned_zeros(0, self._shared.dtype)
        self._prepacked_plan = None
        self._backend.free_scratch()

    def clear_gradients(self) -> None:
        for worker in self._workers[: self._num_workers_with_gradients]:
            worker.gradient.fill(0)

    def for_each_weight_slice(self, plan: Plan, function: WeightSliceFunction) -> None:
        """Call `function` on slices that cover the flat weights, using the plan's threads.

        Kernels that divide their work among threads themselves get all weights as one slice.
        """
        num_weights = self._shared.num_weights
        touched = self.touched_weights.flags
        if num_weights == 0:
            return
        if self._kernels_have_threads:
            self._backend.set_num_threads(plan.threads if self._context_depth else 1)
            function(_ALL_WEIGHTS, touched)
        else:
            parts = _split_weights(num_weights, plan.workers)
            self._run_in_parallel(plan.team_size, lambda i: function(parts[i], touched), len(parts))


@lru_cache
def _split_rows(num_rows: int, micro_batch_size: int) -> list[slice]:
    return list(blocks(num_rows, micro_batch_size))


@lru_cache
def _split_weights(num_weights: int, num_workers: int) -> list[slice]:
    """Return at most one aligned slice per worker."""
    size = -(-num_weights // (_WEIGHT_SLICE_ALIGNMENT * num_workers)) * _WEIGHT_SLICE_ALIGNMENT
    return list(blocks(num_weights, max(_MIN_WEIGHTS_PER_THREAD, size)))
