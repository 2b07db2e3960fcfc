"""One thread's arena and gradient, and a plan's steps bound to them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..compiler.steps import Step, calls_of
from ..data.source import Feed, Pick
from ..graph.ops.base import Call, Op
from ..graph.value import Value
from ..kernels.arrays import Array, aligned_bytes, aligned_zeros
from ..kernels.backend import Backend, Bound, Recorder
from .layout import Plan
from .marks import Marks

_MOST_WIDTHS = 5  # Of a plan. The one that has been idle longest makes room.


class BoundStep(NamedTuple):
    step: Step
    call: Call
    run: Bound
    lanes: int


class _Binding(NamedTuple):
    inputs: list[Array]
    steps: list[BoundStep]
    runs: list[Bound]  # The same steps, with the loops of neighbours as one call.
    outputs: list[Array]


class Work(NamedTuple):
    plan: Plan
    feeds: Sequence[Feed]  # For the plan's first inputs.
    pick: Pick
    batch: int  # Samples in one run of the file.
    factors: Sequence[Array] = ()  # For its last inputs, with a number per row.
    around: Callable[[BoundStep], None] | None = None  # Runs each step, to time or inspect it.
    comes_again: bool = False  # Whether later work may ask for the same rows.
    parts: Sequence[slice] = ()  # The micro-batches, if the rows cannot be cut anywhere.


class Shared:
    """What all workers of an engine have in common."""

    def __init__(self, backend: Backend, slices: Mapping[int, slice], dtype: np.dtype[Any]) -> None:
        self.backend, self.slices, self.dtype = backend, slices, dtype
        self.weight_count = max((s.stop for s in slices.values()), default=0)
        self.marks = Marks(self.weight_count)
        self.prepared = aligned_zeros(0, dtype)


class Worker:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.gradient = aligned_zeros(shared.weight_count, shared.dtype)
        self.memory = aligned_bytes(0)
        self._bindings: WeakKeyDictionary[Plan, dict[int, _Binding]] = WeakKeyDictionary()

    def _place(self, gradient: Value) -> int:
        assert gradient.tensor is not None
        return int(self._shared.slices[gradient.tensor].start) + gradient.place

    def _array(self, value: Value, plan: Plan, lanes: int) -> Array:
        owner, shape = value.owner, value.array_shape(lanes)
        if owner.data is not None:
            return owner.data.reshape(shape)
        if owner.is_parameter_gradient:
            return self.gradient[self._place(owner) :][: value.size].reshape(shape)
        return np.ndarray(shape, value.dtype, self.memory, plan.arena.offsets[owner])

    def _bind(self, plan: Plan, lanes: int) -> _Binding:
        array_of = partial(self._array, plan=plan, lanes=lanes)
        steps, runs, recorder = [], list[Bound](), Recorder(self._shared.backend)
        for step in plan.schedule.steps:
            width = 1 if step.lane_by_lane else lanes
            for call in calls_of(step, array_of, self._shared.backend, lanes):
                if step.phase != "backward" and step.node in plan.prepared:
                    call.prepared = self._shared.prepared[plan.prepared[step.node]]
                steps.append(BoundStep(step, call, self._marking(step, call, plan), width))
                if step.binds and plan.passes.bind_steps and call.backend is self._shared.backend:
                    call.backend = recorder
                    step.run(call)
                    call.backend = self._shared.backend
                else:
                    runs += [*recorder.take(), steps[-1].run]
        inputs, outputs = (
            list(map(array_of, side)) for side in (plan.schedule.inputs, plan.schedule.outputs)
        )
        return _Binding(inputs, steps, runs + recorder.take(), outputs)

    def _marking(self, step: Step, call: Call, plan: Plan) -> Bound:
        """Marks the weights whose gradient the step adds to: now, or as it picks them."""
        marks, op = self._shared.marks, step.node.op
        picks = plan.passes.skip_unread_rows and step.run == op.backward and op.picks_runs
        for dx in step.dxs:
            if dx and dx.is_parameter_gradient and picks and dx.size >= marks.FEWEST:
                return partial(_run_and_mark, op, call, marks, self._place(dx))
            if dx and dx.is_parameter_gradient:
                marks.add_span(self._place(dx), dx.size)
        return partial(step.run, call)

    def free_arena(self) -> None:
        self._bindings.clear()
        self.memory = aligned_bytes(0)

    def bound(self, plan: Plan, lanes: int) -> _Binding:
        if len(self.memory) < plan.arena.size:
            self.free_arena()  # Before the new one is made.
            self.memory = aligned_bytes(plan.arena.size)
        by_lanes = self._bindings.get(plan) or self._bindings.setdefault(plan, {})
        if lanes not in by_lanes and len(by_lanes) >= _MOST_WIDTHS:
            del by_lanes[next(iter(by_lanes))]
        by_lanes[lanes] = by_lanes.pop(lanes) if lanes in by_lanes else self._bind(plan, lanes)
        return by_lanes[lanes]

    def run(self, work: Work, part: slice, results: Sequence[Array]) -> None:
        plan, feeds, pick, batch, factors, around, *_ = work
        rows = pick.rows[part]
        count, lanes = len(rows), -(-len(rows) // batch)
        if count < lanes * batch:  # Real samples fill up, since zeros could give NaN.
            rows = np.resize(rows, lanes * batch)
        inputs, steps, runs, outputs = self.bound(plan, lanes)
        pick = pick._replace(rows=rows, parts=None if pick.parts is None else pick.parts[part])
        for feed, array in zip(feeds, inputs, strict=False):
            if array.shape[1:2] == (batch,):
                feed.fill(pick, array.reshape(len(rows), *array.shape[2:]))
            else:
                feed.fill(pick._replace(rows=rows[::batch]), array)
        for factor, array in zip(factors, inputs[len(feeds) :], strict=True):
            flat = array.reshape(-1)
            flat[:count], flat[count:] = factor[part], 0
        if around:
            for step in steps:
                around(step)
        else:
            for run in runs:
                run()
        for result, array in zip(results, outputs, strict=True):
            result[part] = array.reshape(-1, result.shape[1])[:count]


def _run_and_mark(op: Op, call: Call, marks: Marks, place: int) -> None:
    op.backward(call)
    starts, length = op.picked_runs(call)
    marks.add_runs(place + starts, length)
