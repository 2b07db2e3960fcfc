"""A worker: runs micro-batches on one thread, in its own arena and with its own gradient array.

A plan's steps are *bound* once for each micro-batch size: their values become views of the arena,
and consecutive kernel calls are recorded so that they replay as one call.

A plan is a compiled list of steps (operator calls), and the arena is the memory for its
activations. A row is a sample's index in the dataset, and a lane is one inference of the model. A
feed reads one input or target of the dataset into arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..compiler.steps import Step, make_calls
from ..data.feed import BatchIndex, Feed
from ..graph.ops.base import Call, Op
from ..graph.value import Value
from ..kernels.arrays import Array, aligned_bytes, aligned_zeros
from ..kernels.backend import BoundCall, RecordingBackend
from .planning import Plan
from .touched_weights import MIN_TRACKED_TABLE_SIZE, TouchedWeights

_MAX_BOUND_SIZES = 5  # Micro-batch sizes per plan. The least recently used one is evicted.
# Under a memory budget, a worker that would hold more bound steps than this keeps only one plan's.
_MAX_BUDGETED_STEPS = 4096


class BoundStep(NamedTuple):
    """A step with its arrays. `run()` executes it."""

    step: Step
    call: Call
    run: BoundCall
    lanes: int


StepHook = Callable[[BoundStep], None]
"""Is called in place of each step, to time or inspect it. It must call the step's `run`."""


class _BoundPlan(NamedTuple):
    """A plan's steps, bound to one worker's arena for one micro-batch size."""

    inputs: list[Array]
    steps: list[BoundStep]
    merged_calls: list[BoundCall]  # The same steps, with consecutive kernel calls merged into one.
    outputs: list[Array]


class BatchJob(NamedTuple):
    """A request to run a plan on one batch."""

    plan: Plan
    feeds: Sequence[Feed]  # They fill the plan's first inputs.
    batch_index: BatchIndex  # The batch's rows.
    model_batch_size: int  # The batch size in the model file, and so the rows per lane.
    row_weights: Sequence[Array] = ()  # The plan's last inputs, with the rows on axis 0.
    step_hook: StepHook | None = None
    revisits_rows: bool = False  # Later jobs may ask for the same rows.
    micro_batches: Sequence[slice] = ()  # A fixed split of the rows. By default the engine splits.

    def select_rows(self, positions: Array) -> "BatchJob":
        """Return the job for the rows at these positions of the batch."""
        return self._replace(
            batch_index=self.batch_index.select(positions),
            row_weights=[weights[positions] for weights in self.row_weights],
        )


class SharedWorkerState:
    """What all workers of an engine share."""

    def __init__(
        self, gradient_slices: Mapping[int, slice], dtype: np.dtype[Any], has_memory_budget: bool
    ) -> None:
        self.has_memory_budget = has_memory_budget
        self.gradient_slices = gradient_slices  # Each tensor's place in the flat gradient.
        self.dtype = dtype
        self.num_weights = max((part.stop for part in gradient_slices.values()), default=0)
        self.touched_weights = TouchedWeights(self.num_weights)
        self.prepacked_weights = aligned_zeros(0, dtype)


class Worker:
    """Runs micro-batches, and accumulates their gradients in the flat array `gradient`.

    All plans use the same arena, `arena`, which grows to the size of the largest.
    """

    def __init__(self, shared: SharedWorkerState) -> None:
        self._shared = shared
        self.gradient = aligned_zeros(shared.num_weights, shared.dtype)
        self.arena = aligned_bytes(0)
        # By plan, then by the number of lanes.
        self._bound_plans: WeakKeyDictionary[Plan, dict[int, _BoundPlan]] = WeakKeyDictionary()

    def _get_gradient_offset(self, gradient: Value) -> int:
        """Return where a parameter's gradient starts in the flat gradient."""
        assert gradient.tensor is not None
        return int(self._shared.gradient_slices[gradient.tensor].start) + gradient.gradient_offset

    def _get_array(self, value: Value, plan: Plan, lanes: int) -> Array:
        """Return the value's array: a constant, a weight, or a view of the gradient or arena."""
        owner = value.owner
        shape = value.array_shape(lanes)
        if owner.data is not None:
            return owner.data.reshape(shape)
        if owner.is_parameter_gradient:
            offset = self._get_gradient_offset(owner)
            return self.gradient[offset : offset + value.size].reshape(shape)
        return np.ndarray(shape, value.dtype, self.arena, plan.arena.offsets[owner])

    def _bind(self, plan: Plan, lanes: int) -> _BoundPlan:
        backend = plan.backend
        get_array = partial(self._get_array, plan=plan, lanes=lanes)
        recorder = RecordingBackend(backend)
        steps = []
        merged_calls: list[BoundCall] = []
        for step in plan.schedule.steps:
            for call in make_calls(step, get_array, backend, lanes):
                if step.phase != "backward" and step.node in plan.prepacked_slices:
                    call.prepared = self._shared.prepacked_weights[plan.prepacked_slices[step.node]]
                run = self._bind_step(step, call, plan)
                steps.append(BoundStep(step, call, run, 1 if step.lane_by_lane else lanes))
                if step.binds and plan.passes.bind_steps and call.backend is backend:
                    call.backend = recorder  # It records the kernel calls and runs none.
                    step.run(call)
                    call.backend = backend
                else:
                    merged_calls += [*recorder.take(), run]
        merged_calls += recorder.take()
        inputs = [get_array(value) for value in plan.schedule.inputs]
        outputs = [get_array(value) for value in plan.schedule.outputs]
        return _BoundPlan(inputs, steps, merged_calls, outputs)

    def _bind_step(self, step: Step, call: Call, plan: Plan) -> BoundCall:
        """Return a function that runs the step, and mark the weights that get a gradient from it.

        The rows of a large embedding table are marked later, each time that the step has run.
        """
        touched = self._shared.touched_weights
        op = step.node.op
        is_sparse = (
            plan.passes.skip_unread_rows and step.run == op.backward and op.has_sparse_gradient
        )
        for gradient in step.dxs:
            if gradient and gradient.is_parameter_gradient:
                offset = self._get_gradient_offset(gradient)
                if is_sparse and gradient.size >= MIN_TRACKED_TABLE_SIZE:
                    return partial(_run_sparse_backward, op, call, touched, offset)
                touched.mark_range(offset, gradient.size)
        return partial(step.run, call)

    def free_arena(self) -> None:
        """Free the arena, and drop the bound steps that point into it."""
        self._bound_plans.clear()
        self.arena = aligned_bytes(0)

    def get_bound_plan(self, plan: Plan, lanes: int) -> _BoundPlan:
        """Return the plan's steps bound for this many lanes, and grow the arena if necessary."""
        if len(self.arena) < plan.arena.size:
            self.free_arena()  # First, so that the old and the new arena never exist together.
            self.arena = aligned_bytes(plan.arena.size)
        by_lanes = self._bound_plans.get(plan)
        if by_lanes is None:
            by_lanes = self._bound_plans[plan] = {}
        if lanes in by_lanes:
            by_lanes[lanes] = by_lanes.pop(lanes)  # The most recently used entry comes last.
        else:
            if len(by_lanes) >= _MAX_BOUND_SIZES:
                by_lanes.pop(next(iter(by_lanes)))
            if self._shared.has_memory_budget:
                self._make_room_for(plan)
            by_lanes[lanes] = self._bind(plan, lanes)
        return by_lanes[lanes]

    def _make_room_for(self, plan: Plan) -> None:
        """Drop all bound steps if they are many, as those of a long unrolled sequence are."""
        bound = list(self._bound_plans.values())
        count = sum(len(entry.steps) for by_lanes in bound for entry in by_lanes.values())
        if count + len(plan.schedule.steps) > _MAX_BUDGETED_STEPS:
            for by_lanes in bound:
                by_lanes.clear()

    def run(self, job: BatchJob, micro_batch: slice, results: Sequence[Array]) -> None:
        """Run a slice of the job's rows, and write the outputs to the same slice of `results`."""
        batch_index = job.batch_index.select(micro_batch)
        rows_per_lane = job.model_batch_size
        num_rows = len(batch_index.rows)
        lanes = -(-num_rows // rows_per_lane)
        num_padded_rows = lanes * rows_per_lane
        if num_rows < num_padded_rows:
            # The last lane is filled with repeated samples, because zeros could give NaN.
            batch_index = batch_index._replace(rows=np.resize(batch_index.rows, num_padded_rows))
        inputs, steps, merged_calls, outputs = self.get_bound_plan(job.plan, lanes)
        for feed, array in zip(job.feeds, inputs, strict=False):
            if array.shape[1:2] == (rows_per_lane,):
                feed.fill(batch_index, array.reshape(num_padded_rows, *array.shape[2:]))
            else:  # An input without a batch axis takes the first row of each lane.
                feed.fill(batch_index._replace(rows=batch_index.rows[::rows_per_lane]), array)
        for weights, array in zip(job.row_weights, inputs[len(job.feeds) :], strict=True):
            flat = array.reshape(-1, *weights.shape[1:])
            flat[:num_rows] = weights[micro_batch]
            flat[num_rows:] = 0
        if job.step_hook:
            for step in steps:
                job.step_hook(step)
        else:
            for call in merged_calls:
                call()
        for result, array in zip(results, outputs, strict=True):
            result[micro_batch] = array.reshape(-1, result.shape[1])[:num_rows]


def _run_sparse_backward(op: Op, call: Call, touched: TouchedWeights, offset: int) -> None:
    """Run a lookup's backward pass, and mark the rows of the table that got a gradient."""
    op.backward(call)
    starts, length = op.gradient_spans(call)
    touched.mark_ranges(offset + starts, length)
