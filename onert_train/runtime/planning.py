"""Chooses how a schedule runs: the threads, the micro-batch size and the recomputation.

Candidate plans are tried from the fastest to the smallest, until one fits into memory. The choice
rests on a fixed cost model and never on timing, so that it is the same in every run.

A schedule is the list of forward and backward steps. A lane is one inference of the model, and an
invocation is the lanes that belong together: one lane, or for a language model one per token of a
sequence. A worker runs one micro-batch of lanes at a time, in its own arena (memory for
activations), on a team of threads.
Prepacked weights are copies in the layout that the C kernels read.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..compiler.arena import Arena, plan_arena
from ..compiler.passes import Passes
from ..compiler.program import Node
from ..compiler.steps import Schedule, Step
from ..data.feed import Feed
from ..data.sampler import round_to_bucket
from ..errors import ModelError, SettingsError
from ..graph.limits import MAX_PLANNED_BYTES
from ..graph.ops.linear import Dense
from ..graph.ops.quantized_weights import DequantizeConstant
from ..graph.value import Value
from ..kernels.backend import Backend
from ..machine import MB, format_size, get_usable_memory
from .memory import (
    FLOAT_BYTES,
    STEP_BYTES,
    count_constant_bytes,
    count_packed_weight_bytes,
    estimate_prefetch_bytes,
    estimate_worker_bytes,
)

_BUDGET_MARGIN = 1.04  # A plan's memory is only an estimate, but the budget must hold.
_CHECKPOINT_SEGMENT_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_PREPACKED_ALIGNMENT = 16  # Elements.

# The cost model of one core.
_CPU_CACHE_BYTES = 8 * MB
_FLOPS_PER_SECOND = 70e9
_BYTES_PER_SECOND = 20e9
# With less work per Python call, parallel workers lose more time to the GIL than they gain.
_MIN_SECONDS_PER_PYTHON_CALL = 20e-6
_PYTHON_CALLS_PER_MICRO_BATCH = 16  # The overhead before the first step.
_TEAM_SYNC_SECONDS = 3e-6  # Per step.
_MAX_TEAM_OVERHEAD = 0.05  # As a fraction of the time of all steps.


@dataclass(frozen=True, eq=False)
class Plan:
    """A schedule with all decisions on how to run it."""

    schedule: Schedule
    arena: Arena  # Each worker has one of these.
    lanes: int  # The size of a micro-batch.
    workers: int  # The number of micro-batches that run at a time.
    team_size: int  # The threads that share each kernel call of one worker.
    prefetch_threads: int  # The threads that decode samples before the workers need them.
    segments: int  # For gradient checkpointing. With 1, no segment is recomputed.
    total_bytes: int  # The predicted peak memory of the whole process.
    passes: Passes
    backend: Backend
    prepacked_slices: Mapping[Node, slice]  # Each layer's place in the buffer of prepacked weights.

    @cached_property
    def threads(self) -> int:
        return self.workers * self.team_size

    @cached_property
    def prepacked_elements(self) -> int:
        return _count_prepacked_elements(self.prepacked_slices)

    @cached_property
    def output_specs(self) -> list[tuple[int, np.dtype[Any]]]:
        """Each output's number of elements per lane, and its dtype."""
        return [(value.size, value.dtype) for value in self.schedule.outputs]

    @property
    def buffer_bytes(self) -> int:
        """The memory of this plan's own constants, arenas and prepacked weights."""
        arena_bytes = self.workers * self.arena.size
        prepacked_bytes = FLOAT_BYTES * self.prepacked_elements
        return count_constant_bytes(self.schedule) + arena_bytes + prepacked_bytes


class LaneSpan(NamedTuple):
    """The number of lanes per invocation: 1, or a sequence's length if lanes are its positions."""

    typical: int = 1
    maximum: int = 1

    @property
    def has_many_lanes(self) -> bool:
        return self.maximum > 1

    def count_lanes(self, num_invocations: int) -> int:
        """Return the number of lanes in a micro-batch of this many invocations.

        That is one lane each or, for a language model, one per token. The token count is rounded up
        to one of a few standard sizes, and is never below the length of the longest sequence.
        """
        if not self.has_many_lanes:
            return num_invocations
        return int(round_to_bucket(max(self.maximum, num_invocations * self.typical)))


@dataclass(frozen=True)
class PlanConstraints:
    """The resources that a plan may use, and the memory that is needed whatever the plan."""

    threads: int
    backend: Backend
    memory_budget: int | None
    feeds: Collection[Feed]
    fixed_bytes: int  # The interpreter, the data and the caller's arrays, but not the constants.
    gradient_bytes_per_worker: int
    export_bytes: int = 0  # Needed only after the arenas are freed.
    max_workers: int | None = None
    span: LaneSpan = LaneSpan()  # noqa: RUF009 - a tuple


def choose_plan(
    make_schedule: Callable[[int], Schedule],
    num_invocations: int,
    constraints: PlanConstraints,
    passes: Passes,
) -> Plan:
    """Return the fastest plan that fits into memory, for batches of `num_invocations` invocations.

    `make_schedule` takes the number of segments for gradient checkpointing.
    """
    machine_limit = min(get_usable_memory(), MAX_PLANNED_BYTES)
    limit = min(constraints.memory_budget or machine_limit, machine_limit)
    min_required = math.inf
    for plan in _generate_candidates(make_schedule, num_invocations, constraints, passes):
        required = plan.total_bytes * _BUDGET_MARGIN
        if required <= limit:
            return plan
        min_required = min(min_required, required)
    if min_required > machine_limit:
        raise ModelError(
            f"the model needs {format_size(min_required)} of memory; the limit here is "
            f"{format_size(machine_limit)}"
        )
    raise SettingsError(
        f"--memory-budget {format_size(limit)} is too small: the minimum for this run is "
        f"{math.ceil(min_required / MB)}MB. Fewer trained layers or --optimizer sgd need less"
    )


def _generate_candidates(
    make_schedule: Callable[[int], Schedule],
    num_invocations: int,
    constraints: PlanConstraints,
    passes: Passes,
) -> Iterator[Plan]:
    """Yield plans from the fastest to the smallest.

    Memory is saved first by smaller micro-batches, then by fewer workers, and last by gradient
    checkpointing.
    """
    backend = constraints.backend
    span = constraints.span
    base_schedule = make_schedule(1)
    fixed_bytes = constraints.fixed_bytes + count_constant_bytes(base_schedule)
    may_prepack = backend.has_compiled_kernels and passes.prepare_weights

    def make_plan(workers: int, micro_batch: int, segments: int, favors_speed: bool) -> Plan:
        """Build a plan. With `favors_speed`, it prepacks weights and prefetches on all threads."""
        schedule = base_schedule if segments == 1 else make_schedule(segments)
        lanes = span.count_lanes(micro_batch)
        arena = plan_arena(schedule, lanes, passes)
        team_size = constraints.threads // workers
        prefetch_threads = constraints.threads if favors_speed else workers
        prepacked_slices = {}
        if favors_speed and may_prepack:
            batch_lanes = num_invocations * span.typical
            prepacked_slices = _place_prepacked_weights(schedule, lanes, batch_lanes)
        bytes_per_worker = (
            arena.size
            + constraints.gradient_bytes_per_worker
            + estimate_worker_bytes(schedule, lanes, team_size, backend)
        )
        total_bytes = (
            fixed_bytes
            + workers * bytes_per_worker
            + prefetch_threads * estimate_prefetch_bytes(constraints.feeds)
            + max(0, constraints.export_bytes - workers * arena.size)
            + FLOAT_BYTES * _count_prepacked_elements(prepacked_slices)
        )
        return Plan(
            schedule=schedule,
            arena=arena,
            lanes=lanes,
            workers=workers,
            team_size=team_size,
            prefetch_threads=prefetch_threads,
            segments=segments,
            total_bytes=total_bytes,
            passes=passes,
            backend=backend,
            prepacked_slices=prepacked_slices,
        )

    max_workers, max_micro_batch = _choose_fastest_split(
        base_schedule, num_invocations, constraints, passes
    )
    for workers in range(max_workers, 0, -1):
        invocations_per_worker = math.ceil(num_invocations / workers)
        num_micro_batches = math.ceil(invocations_per_worker / max_micro_batch)
        micro_batch = math.ceil(invocations_per_worker / num_micro_batches)
        while micro_batch:
            yield make_plan(workers, micro_batch, segments=1, favors_speed=True)
            yield make_plan(workers, micro_batch, segments=1, favors_speed=False)
            micro_batch //= 2
    if base_schedule.gradient_flow and _may_gain_from_checkpointing(base_schedule, span, passes):
        for segments in _CHECKPOINT_SEGMENT_COUNTS:
            yield make_plan(workers=1, micro_batch=1, segments=segments, favors_speed=False)


def _may_gain_from_checkpointing(schedule: Schedule, span: LaneSpan, passes: Passes) -> bool:
    """Return whether the activations take more memory than the steps that recompute them would."""
    forward_steps = sum(step.phase == "forward" for step in schedule.steps)
    return plan_arena(schedule, span.count_lanes(1), passes).size > forward_steps * STEP_BYTES / 2


def _choose_fastest_split(
    schedule: Schedule, num_invocations: int, constraints: PlanConstraints, passes: Passes
) -> tuple[int, int]:
    """Return the fastest number of workers, and the most invocations for one micro-batch."""
    is_compiled = constraints.backend.has_compiled_kernels
    span = constraints.span
    weight_bytes = _count_weight_bytes(schedule)
    # A thread's activations should fit into the CPU cache. If the weights do not fit there, every
    # micro-batch reads them from main memory, so the activations may grow to the weights' size.
    # The same holds for the Python objects of a long unrolled sequence's steps.
    target_bytes = max(_CPU_CACHE_BYTES, weight_bytes, len(schedule.steps) * STEP_BYTES // 8)
    decoded_bytes = max((value.nbytes(1) for value in _list_decoded_weights(schedule)), default=0)
    activation_bytes = max(1, plan_arena(schedule, span.typical, passes).size - decoded_bytes)
    invocations_per_thread = target_bytes / activation_bytes

    # Two workers are a little faster than one team of two, so threads form pairs only where
    # sharing an arena and a gradient saves memory.
    has_large_gradient = 8 * constraints.gradient_bytes_per_worker > weight_bytes
    pairs_save_memory = invocations_per_thread < 1 or has_large_gradient
    can_pair = is_compiled and constraints.threads % 2 == 0 and not span.has_many_lanes
    pair_lanes = min(num_invocations, max(1, int(2 * invocations_per_thread)))
    uses_pairs = can_pair and pairs_save_memory and _is_efficient_in_pairs(schedule, pair_lanes)
    team_size = 2 if uses_pairs else 1

    max_micro_batch = max(1, int(team_size * invocations_per_thread))
    workers = min(constraints.threads // team_size, num_invocations)
    if constraints.max_workers:
        workers = min(workers, constraints.max_workers)
    while workers > 1:
        lanes = span.typical * min(max_micro_batch, num_invocations // workers)
        if _outweighs_gil_contention(schedule, lanes, is_compiled):
            break
        workers //= 2
    return workers, max_micro_batch


def _count_weight_bytes(schedule: Schedule) -> int:
    """Return the size of the weights that every micro-batch reads. Embeddings are left out."""
    inputs = (
        v for step in schedule.steps if not step.node.op.has_sparse_gradient for v in step.inputs
    )
    weights = {value.owner for value in inputs if value and value.owner.data is not None}
    float_bytes = sum(value.nbytes(1) for value in (*weights, *_list_decoded_weights(schedule)))
    layers = (step.node.op for step in schedule.steps if step.node.op.flops)
    return float_bytes + count_packed_weight_bytes(layers)


def _list_decoded_weights(schedule: Schedule) -> list[Value]:
    return [
        step.results[0] for step in schedule.steps if isinstance(step.node.op, DequantizeConstant)
    ]


def _place_prepacked_weights(schedule: Schedule, lanes: int, batch_lanes: int) -> dict[Node, slice]:
    """Give each layer that gains from prepacked weights a slice of the workers' shared buffer."""
    # Weights that do not fit into the CPU cache are no slower to pack again than to read packed.
    weights_fit_cache = _count_weight_bytes(schedule) <= _CPU_CACHE_BYTES // 2
    has_several_micro_batches = batch_lanes > lanes
    slices: dict[Node, slice] = {}
    slices_by_weights: dict[Hashable, slice] = {}  # The iterations of a loop share one slice.
    offset = 0
    for step in schedule.steps:
        weights = step.inputs[1] if step.phase == "forward" and len(step.inputs) > 1 else None
        if not weights or weights.owner.data is None:
            continue
        op = step.node.op
        is_reused = weights_fit_cache and (has_several_micro_batches or weights.owner.is_constant)
        size = op.prepared_elements(lanes, is_reused)
        if not size:
            continue
        multiplies_integers = isinstance(op, Dense) and bool(op.integer_scales)
        key = weights.owner, weights.shape, size, multiplies_integers
        if key not in slices_by_weights:
            slices_by_weights[key] = slice(offset, offset + size)
            offset += -(-size // _PREPACKED_ALIGNMENT) * _PREPACKED_ALIGNMENT
        slices[step.node] = slices_by_weights[key]
    return slices


def _count_prepacked_elements(slices: Mapping[Node, slice]) -> int:
    return max((part.stop for part in slices.values()), default=0)


def _estimate_seconds(step: Step, lanes: int) -> float:
    """Estimate a step's time on one core, from its FLOPs and the activations that it touches."""
    activation_bytes = sum(value.nbytes(lanes) for value in step.touched if value.varies)
    return step.flops * lanes / _FLOPS_PER_SECOND + activation_bytes / _BYTES_PER_SECOND


def _is_efficient_in_pairs(schedule: Schedule, lanes: int) -> bool:
    """Return whether nearly all time goes to large C kernels, the only work that a team shares."""
    # A step that neither `binds` (calls only kernels) nor is a matrix product runs on one thread.
    serial_steps = (step for step in schedule.steps if not (step.binds or step.flops))
    serial_seconds = sum(_estimate_seconds(step, lanes) for step in serial_steps)
    overhead = serial_seconds + _TEAM_SYNC_SECONDS * len(schedule.steps)
    total_seconds = sum(_estimate_seconds(step, lanes) for step in schedule.steps)
    return overhead < _MAX_TEAM_OVERHEAD * total_seconds


def _outweighs_gil_contention(schedule: Schedule, lanes: int, is_compiled: bool) -> bool:
    """Return whether a micro-batch has enough work per Python call for parallel workers."""
    python_steps = [step for step in schedule.steps if not (is_compiled and step.binds)]
    num_calls = len(python_steps) + _PYTHON_CALLS_PER_MICRO_BATCH
    total_seconds = sum(_estimate_seconds(step, lanes) for step in schedule.steps)
    return total_seconds >= _MIN_SECONDS_PER_PYTHON_CALL * num_calls
