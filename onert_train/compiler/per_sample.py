"""Loops and branches that depend on the samples. Each lane goes its own way through them.

Their bodies are programs of their own, which run on the lanes that need them. The backward pass
runs them forward again, so that nothing of unknown size has to be planned.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from ..errors import DataError
from ..graph.ir import show
from ..graph.limits import MAX_ITERATIONS, MAX_RUN_BY_SAMPLE
from ..graph.ops.base import Call, Op, Spec
from ..graph.ops.site import Site
from ..graph.ops.views import View
from ..graph.value import Value
from ..kernels.arrays import Array
from ..kernels.backend import Backend
from .passes import Passes
from .program import Node, Program, outputs_of, site_of
from .schedule import build_schedule
from .steps import Schedule, calls_of

Compile = Callable[[Sequence[int], Mapping[int, Array]], Program]
Known = Mapping[int, Array]
"""The contents of the inputs that decide shapes, by position."""


class _Effort(threading.local):
    """Loops in loops could each keep to their limit, and still run for days."""

    depth = steps = 0

    def __enter__(self) -> None:
        self.steps *= bool(self.depth)
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


_EFFORT = _Effort()


def chosen_bodies(conditions: Array, count: int) -> Array:
    """For each lane."""
    numbers = (~conditions if conditions.dtype == bool else conditions).reshape(-1).astype(np.intp)
    return np.where((numbers >= 0) & (numbers < count), numbers, count - 1)


class _Routine:
    """A program whose inputs have their position as their `place`."""

    def __init__(self, program: Program) -> None:
        self.program, self._forward = program, build_schedule(program, Passes())
        self.specs = [Spec(value.shape, value.dtype) for value in program.outputs]
        for value in program.inputs:  # This gives them gradients.
            value.trained = value.dtype.kind in "fc"

    @cached_property
    def _backward(self) -> Schedule:
        """Its further inputs are the outputs' gradients."""
        program = self.program
        given, nodes = [Value(*spec) for spec in self.specs], list(program.nodes)
        seeds = {}
        for dy, y in zip(given, program.outputs, strict=True):
            if y.dtype.kind in "fc" and not y.is_constant:
                op = View(site_of(dy))
                nodes.append(Node(op, [dy], outputs_of(op, [dy]), "gradient"))
                seeds[nodes[-1].outputs[0]] = y
        return build_schedule(Program(nodes, [*program.inputs, *given], []), Passes(), seeds)

    def forward(self, backend: Backend, inputs: Sequence[Array], lanes: int) -> list[Array]:
        _EFFORT.steps += len(self._forward.steps)
        return _run(self._forward, backend, inputs, lanes, [])

    def backward(
        self, backend: Backend, inputs: Sequence[Array], dys: Sequence[Array], lanes: int
    ) -> list[Array]:
        dxs = [np.zeros(array.shape, array.dtype) for array in inputs]
        _run(self._backward, backend, [*inputs, *dys], lanes, dxs)
        return dxs


def _run(
    schedule: Schedule, backend: Backend, inputs: Sequence[Array], lanes: int, dxs: Sequence[Array]
) -> list[Array]:
    arrays = dict(zip(schedule.inputs, inputs, strict=True))

    def array_of(value: Value) -> Array:
        owner = value.owner
        if owner.is_parameter_gradient:
            return dxs[owner.place]
        if owner.data is None and owner not in arrays:
            arrays[owner] = np.empty(owner.array_shape(lanes), owner.dtype)
        return (arrays[owner] if owner.data is None else owner.data).reshape(
            value.array_shape(lanes)
        )

    for step in schedule.steps:
        for call in calls_of(step, array_of, backend, lanes):
            step.run(call)
    return list(map(array_of, schedule.outputs))


def _picked(arrays: Sequence[Array], lanes: Array) -> list[Array]:
    return [array if len(array) in (1, len(lanes)) else array[lanes] for array in arrays]


def _add(totals: Sequence[Array | None], parts: Sequence[Array], lanes: Array) -> None:
    for total, part in zip(totals, parts, strict=False):
        if total is not None and len(total) == 1:
            total += part.sum(axis=0)
        elif total is not None:
            total[lanes] += part


class _PerSample(Op):
    joint = True

    def reads(self, slot: int) -> Collection[int]:
        return self.accumulates

    def _dys(self, c: Call, lanes: int) -> list[Array]:
        return [
            np.zeros((lanes, *shape), dtype) if dy is None else dy.copy()
            for dy, (shape, dtype) in zip(c.dys, self.outputs, strict=True)
        ]


class PerSampleBranches(_PerSample):
    """Its last input chooses."""

    def __init__(self, label: str, bodies: Sequence[Program]) -> None:
        self.bodies = list(map(_Routine, bodies))
        self.outputs, self.flops = self.bodies[0].specs, max(body.flops() for body in bodies)
        is_alike = all(body.specs == self.outputs for body in self.bodies)
        Site(label, [], {}, []).support(is_alike, "a choice among results of different shapes")

    def _taken(self, c: Call) -> Iterator[tuple[_Routine, Array]]:
        chosen = chosen_bodies(c.inputs[-1], len(self.bodies))
        chosen = np.broadcast_to(chosen, max(map(len, c.inputs)))
        return ((self.bodies[body], np.flatnonzero(chosen == body)) for body in np.unique(chosen))

    def forward(self, c: Call) -> None:
        for body, lanes in self._taken(c):
            results = body.forward(c.backend, _picked(c.inputs[:-1], lanes), len(lanes))
            for y, result in zip(c.outputs, results, strict=True):
                y[lanes] = result

    def backward(self, c: Call) -> None:
        dys = self._dys(c, max(map(len, c.inputs)))
        for body, lanes in self._taken(c):
            inputs, own = _picked(c.inputs[:-1], lanes), _picked(dys, lanes)
            _add(c.dxs, body.backward(c.backend, inputs, own, len(lanes)), lanes)


class PerSampleLoop(_PerSample):
    """Its first inputs are the values that it carries. Those in `known` follow from no sample."""

    def __init__(
        self,
        label: str,
        first: Sequence[Value],
        known: Known,
        test: Callable[[Known], Program],
        body: Callable[[Known], Program],
    ) -> None:
        self.site, self.known = Site(label, [], {}, []), known
        self.outputs = [Spec(value.shape, value.dtype) for value in first]
        self._makers, self._routines = (test, body), dict[tuple[object, ...], _Routine]()
        self.flops = sum(self._routine(is_body, known).program.flops() for is_body in (False, True))

    def _routine(self, is_body: bool, known: Known) -> _Routine:
        key = is_body, *(array.tobytes() for array in known.values())
        if key not in self._routines:
            routine = _Routine(self._makers[is_body](known))
            for old, new in zip(self.outputs, routine.specs, strict=True) if is_body else ():
                change = f"{old.dtype} {show(old.shape)} to {new.dtype} {show(new.shape)}"
                self.site.support(old == new, f"a loop by the samples that turns {change}")
            is_known = not is_body or all(routine.program.outputs[i].is_constant for i in known)
            self.site.support(is_known, "a shape that follows from the samples")
            self._routines[key] = routine
        return self._routines[key]

    def _rounds(self, c: Call, state: list[Array]) -> Iterator[tuple[_Routine, Array, list[Array]]]:
        """Takes `state` to its end. Yields each round's body, lanes and inputs."""
        count, known = len(state), self.known
        lanes, rest = np.arange(len(state[0])), c.inputs[count:]
        for _ in range(MAX_ITERATIONS + 1):
            inputs = [*(array[lanes] for array in state), *rest]
            (going,) = self._routine(False, known).forward(c.backend, inputs, len(lanes))
            if not going.any():
                return
            if not going.all():
                inputs, lanes = _picked(inputs, np.flatnonzero(going)), lanes[going.reshape(-1)]
                rest = inputs[count:]
            body = self._routine(True, known)
            for array, result in zip(
                state, body.forward(c.backend, inputs, len(lanes)), strict=True
            ):
                array[lanes] = result
            known = {slot: body.program.outputs[slot].array for slot in known}
            yield body, lanes, inputs
            if _EFFORT.steps > MAX_RUN_BY_SAMPLE:
                break
        raise DataError(
            f"{self.site.label}: for a sample, it has not ended after the limit of "
            f"{MAX_ITERATIONS:,} rounds or {MAX_RUN_BY_SAMPLE:,} operators"
        )

    def forward(self, c: Call) -> None:
        for y, x in zip(c.outputs, c.inputs, strict=False):
            y[...] = x
        with _EFFORT:
            deque(self._rounds(c, list(c.outputs)), 0)

    def backward(self, c: Call) -> None:
        width, count = max(map(len, c.inputs)), len(self.outputs)
        state = [np.repeat(x, width // len(x), axis=0) for x in c.inputs[:count]]
        dys = self._dys(c, width)
        with _EFFORT:
            rounds = list(self._rounds(c, state))
        for body, lanes, inputs in reversed(rounds):
            dxs = body.backward(c.backend, inputs, [dy[lanes] for dy in dys], len(lanes))
            for dy, dx in zip(dys, dxs, strict=False):
                dy[lanes] = dx
            _add(c.dxs[count:], dxs[count:], lanes)
        _add(c.dxs, dys, np.arange(width))
