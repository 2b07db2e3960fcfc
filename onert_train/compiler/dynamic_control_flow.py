"""Operators for loops and branches that depend on the data, so that each lane takes its own path.

Their bodies are separate programs, which run on just the lanes that reach them. The backward pass
recomputes the forward pass, so the memory plan needs no room for an unknown number of iterations.

A lane is one inference of the model, and axis 0 of each array counts lanes. `lanes` is their number
where it is an int, and their indices where it is an array. A slot is an input's position.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from ..errors import DataError
from ..graph.ir import format_shape
from ..graph.limits import MAX_DYNAMIC_LOOP_OPERATORS, MAX_ITERATIONS
from ..graph.ops.base import Call, Op, TensorSpec
from ..graph.ops.site import Site
from ..graph.ops.views import View
from ..graph.value import Value
from ..kernels.arrays import Array
from ..kernels.backend import Backend
from .passes import Passes
from .program import Node, Program, make_outputs, make_site
from .schedule import build_schedule
from .steps import Schedule, make_calls

StaticInputs = Mapping[int, Array]
"""The values of the inputs that decide shapes, by slot. They are compiled in as constants."""
BodyCompiler = Callable[[Sequence[int], StaticInputs], Program]
"""Compiles the part of a loop or branch that computes the tensors with these indices."""


class _StepCounter(threading.local):
    """Counts the steps that a thread has run since it entered the outermost dynamic loop.

    Nested loops could each stay within the limit on iterations, and together still run for days.
    """

    depth = 0
    num_steps = 0

    def __enter__(self) -> None:
        if self.depth == 0:
            self.num_steps = 0
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


_STEP_COUNTER = _StepCounter()


def select_branches(conditions: Array, num_branches: int) -> Array:
    """Return the index of the branch that each lane takes.

    True selects the first branch and False the second. An integer out of range selects the last.
    """
    indices = (~conditions if conditions.dtype == bool else conditions).reshape(-1).astype(np.intp)
    return np.where((indices >= 0) & (indices < num_branches), indices, num_branches - 1)


class _Subprogram:
    """A compiled body or loop condition, with its forward and backward pass.

    Its arrays are allocated anew in each run. Each input's `gradient_offset` must be its slot,
    because `_run_schedule` uses it as the index into `input_gradients`.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.output_specs = [TensorSpec(value.shape, value.dtype) for value in program.outputs]
        self._forward_schedule = build_schedule(program, Passes())
        for value in program.inputs:  # Marked as trainable, the inputs get gradients.
            value.trained = value.dtype.kind in "fc"

    @cached_property
    def _backward_schedule(self) -> Schedule:
        """The schedule of both passes. It takes the inputs, then the outputs' gradients."""
        program = self.program
        output_gradients = [Value(*spec) for spec in self.output_specs]
        nodes = list(program.nodes)
        seeds = {}
        for gradient, output in zip(output_gradients, program.outputs, strict=True):
            if output.dtype.kind in "fc" and not output.is_constant:
                # Backpropagation starts at seeds, which must be outputs of nodes. So each given
                # gradient passes through an identity node.
                op = View(make_site(gradient))
                node = Node(op, [gradient], make_outputs(op, [gradient]), "gradient")
                nodes.append(node)
                seeds[node.outputs[0]] = output
        inputs = [*program.inputs, *output_gradients]
        return build_schedule(Program(nodes, inputs, []), Passes(), seeds)

    def forward(self, backend: Backend, inputs: Sequence[Array], lanes: int) -> list[Array]:
        _STEP_COUNTER.num_steps += len(self._forward_schedule.steps)
        return _run_schedule(self._forward_schedule, backend, inputs, lanes, [])

    def backward(
        self,
        backend: Backend,
        inputs: Sequence[Array],
        output_gradients: Sequence[Array],
        lanes: int,
    ) -> list[Array]:
        """Return the gradient of each input."""
        input_gradients = [np.zeros(array.shape, array.dtype) for array in inputs]
        arrays = [*inputs, *output_gradients]
        _run_schedule(self._backward_schedule, backend, arrays, lanes, input_gradients)
        return input_gradients


def _run_schedule(
    schedule: Schedule,
    backend: Backend,
    inputs: Sequence[Array],
    lanes: int,
    input_gradients: Sequence[Array],
) -> list[Array]:
    """Run a schedule in new arrays, add to `input_gradients`, and return its outputs."""
    arrays = dict(zip(schedule.inputs, inputs, strict=True))

    def get_array(value: Value) -> Array:
        owner = value.owner
        if owner.is_parameter_gradient:
            return input_gradients[owner.gradient_offset]
        if owner.data is not None:
            return owner.data.reshape(value.array_shape(lanes))
        if owner not in arrays:
            arrays[owner] = np.empty(owner.array_shape(lanes), owner.dtype)
        return arrays[owner].reshape(value.array_shape(lanes))

    for step in schedule.steps:
        for call in make_calls(step, get_array, backend, lanes):
            step.run(call)
    return [get_array(value) for value in schedule.outputs]


def _gather_lanes(arrays: Sequence[Array], lanes: Array) -> list[Array]:
    """Select these lanes of each array. An array with one lane broadcasts, so it stays as it is."""
    return [array if len(array) in (1, len(lanes)) else array[lanes] for array in arrays]


def _add_to_lanes(totals: Sequence[Array | None], terms: Sequence[Array], lanes: Array) -> None:
    """Add each term to these lanes of its total. A total with one lane gets the sum over lanes."""
    for total, term in zip(totals, terms, strict=False):
        if total is None:
            continue
        if len(total) == 1:
            total += term.sum(axis=0)
        else:
            total[lanes] += term


def _count_lanes(call: Call) -> int:
    return max(len(array) for array in call.inputs)


class _DynamicControlFlow(Op):
    """The common base of `DynamicBranch` and `DynamicLoop`."""

    joint_backward = True

    def reads(self, slot: int) -> Collection[int]:
        return self.accumulates  # Lowering sets this to all inputs, which recomputation needs.

    def _copy_output_gradients(self, c: Call, lanes: int) -> list[Array]:
        """Return a copy of each output's gradient, or zeros if the loss does not depend on it."""
        return [
            np.zeros((lanes, *shape), dtype) if gradient is None else gradient.copy()
            for gradient, (shape, dtype) in zip(c.dys, self.outputs, strict=True)
        ]


class DynamicBranch(_DynamicControlFlow):
    """An if or a switch. Its last input is the condition, and the others go to the bodies."""

    def __init__(self, name: str, bodies: Sequence[Program]) -> None:
        self.bodies = [_Subprogram(body) for body in bodies]
        self.outputs = self.bodies[0].output_specs
        self.flops = max(body.flops() for body in bodies)
        Site(name, [], {}, []).require_supported(
            all(body.output_specs == self.outputs for body in self.bodies),
            "a choice among results of different shapes",
        )

    def _group_lanes_by_body(self, c: Call) -> Iterator[tuple[_Subprogram, Array]]:
        """Yield each body that some lane takes, with the indices of those lanes."""
        branches = select_branches(c.inputs[-1], len(self.bodies))
        branches = np.broadcast_to(branches, _count_lanes(c))
        for branch in np.unique(branches):
            yield self.bodies[branch], np.flatnonzero(branches == branch)

    def forward(self, c: Call) -> None:
        for body, lanes in self._group_lanes_by_body(c):
            results = body.forward(c.backend, _gather_lanes(c.inputs[:-1], lanes), len(lanes))
            for output, result in zip(c.outputs, results, strict=True):
                output[lanes] = result

    def backward(self, c: Call) -> None:
        output_gradients = self._copy_output_gradients(c, _count_lanes(c))
        for body, lanes in self._group_lanes_by_body(c):
            inputs = _gather_lanes(c.inputs[:-1], lanes)
            gradients = _gather_lanes(output_gradients, lanes)
            _add_to_lanes(c.dxs, body.backward(c.backend, inputs, gradients, len(lanes)), lanes)


class DynamicLoop(_DynamicControlFlow):
    """A while loop. Its inputs are the loop variables, then the outer values that it reads.

    `static_inputs` holds the initial values of the loop variables that decide shapes, such as a
    counter. They must not depend on the data: the condition and the body are compiled once for each
    combination of their values.
    """

    def __init__(
        self,
        name: str,
        initial_values: Sequence[Value],
        static_inputs: StaticInputs,
        compile_condition: Callable[[StaticInputs], Program],
        compile_body: Callable[[StaticInputs], Program],
    ) -> None:
        self.outputs = [TensorSpec(value.shape, value.dtype) for value in initial_values]
        self._site = Site(name, [], {}, [])
        self._initial_static_inputs = static_inputs
        self._compile_condition = compile_condition
        self._compile_body = compile_body
        self._conditions: dict[tuple[bytes, ...], _Subprogram] = {}
        self._bodies: dict[tuple[bytes, ...], _Subprogram] = {}
        condition = self._get_condition(static_inputs)
        body = self._get_body(static_inputs)
        self.flops = condition.program.flops() + body.program.flops()

    def _get_condition(self, static_inputs: StaticInputs) -> _Subprogram:
        key = _make_cache_key(static_inputs)
        if key not in self._conditions:
            self._conditions[key] = _Subprogram(self._compile_condition(static_inputs))
        return self._conditions[key]

    def _get_body(self, static_inputs: StaticInputs) -> _Subprogram:
        key = _make_cache_key(static_inputs)
        if key not in self._bodies:
            body = _Subprogram(self._compile_body(static_inputs))
            for old, new in zip(self.outputs, body.output_specs, strict=True):
                change = (
                    f"{old.dtype} {format_shape(old.shape)} to "
                    f"{new.dtype} {format_shape(new.shape)}"
                )
                self._site.require_supported(
                    old == new, f"a data-dependent loop that turns {change}"
                )
            stays_static = all(body.program.outputs[slot].is_constant for slot in static_inputs)
            self._site.require_supported(stays_static, "a shape that depends on the samples")
            self._bodies[key] = body
        return self._bodies[key]

    def _iterate(
        self, c: Call, variables: Sequence[Array]
    ) -> Iterator[tuple[_Subprogram, Array, list[Array]]]:
        """Run the loop to its end, updating `variables` in place.

        After each iteration, yield the body, the lanes that ran it, and its inputs.
        """
        static_inputs = self._initial_static_inputs
        lanes = np.arange(len(variables[0]))
        outer_values = c.inputs[len(variables) :]
        for _ in range(MAX_ITERATIONS + 1):
            inputs = [*(variable[lanes] for variable in variables), *outer_values]
            (continues,) = self._get_condition(static_inputs).forward(c.backend, inputs, len(lanes))
            if not continues.any():
                return
            if not continues.all():
                inputs = _gather_lanes(inputs, np.flatnonzero(continues))
                lanes = lanes[continues.reshape(-1)]
                outer_values = inputs[len(variables) :]
            body = self._get_body(static_inputs)
            for variable, result in zip(
                variables, body.forward(c.backend, inputs, len(lanes)), strict=True
            ):
                variable[lanes] = result
            static_inputs = {slot: body.program.outputs[slot].array for slot in static_inputs}
            yield body, lanes, inputs
            if _STEP_COUNTER.num_steps > MAX_DYNAMIC_LOOP_OPERATORS:
                break
        raise DataError(
            f"{self._site.label}: for a sample, it has not ended after the limit of "
            f"{MAX_ITERATIONS:,} rounds or {MAX_DYNAMIC_LOOP_OPERATORS:,} operators"
        )

    def forward(self, c: Call) -> None:
        for output, initial in zip(c.outputs, c.inputs, strict=False):
            output[...] = initial
        with _STEP_COUNTER:
            for _ in self._iterate(c, c.outputs):
                pass

    def backward(self, c: Call) -> None:
        num_lanes = _count_lanes(c)
        num_variables = len(self.outputs)
        variables = [np.repeat(x, num_lanes // len(x), axis=0) for x in c.inputs[:num_variables]]
        variable_gradients = self._copy_output_gradients(c, num_lanes)
        with _STEP_COUNTER:
            iterations = list(self._iterate(c, variables))
        for body, lanes, inputs in reversed(iterations):
            output_gradients = [gradient[lanes] for gradient in variable_gradients]
            input_gradients = body.backward(c.backend, inputs, output_gradients, len(lanes))
            for gradient, input_gradient in zip(variable_gradients, input_gradients, strict=False):
                gradient[lanes] = input_gradient
            _add_to_lanes(c.dxs[num_variables:], input_gradients[num_variables:], lanes)
        _add_to_lanes(c.dxs, variable_gradients, np.arange(num_lanes))


def _make_cache_key(static_inputs: StaticInputs) -> tuple[bytes, ...]:
    return tuple(array.tobytes() for array in static_inputs.values())
