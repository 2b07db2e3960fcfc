"""Lowers a `Graph` to a `Program`, including its control flow.

Time steps and loops with a constant trip count are unrolled, and branches with a constant condition
are inlined. Control flow that depends on the data becomes an operator of `dynamic_control_flow`.

The graph is the file's, with tensors known by index. The program is a flat list of nodes that read
and write `Value`s of fixed shapes. `bindings` holds what overrides the file, such as the trainable
weights and the input shapes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from ..graph.ir import OMITTED, Graph, Operation, format_shape
from ..graph.limits import MAX_ITERATIONS, MAX_UNROLLED_OPERATORS
from ..graph.ops import get_op_def, op_label
from ..graph.ops.control_flow import ControlFlowOp, Loop, control_flow_tensors
from ..graph.ops.reductions import ReduceExtreme
from ..graph.ops.site import Site
from ..graph.traversal import downstream_of, execution_order, upstream_of
from ..graph.value import Value, constant
from .bindings import Bindings, TimeUnrolling
from .dynamic_control_flow import (
    BodyCompiler,
    DynamicBranch,
    DynamicLoop,
    StaticInputs,
    select_branches,
)
from .emitter import Emitter
from .parallel_decode import parallelize_decoder
from .program import Node, Program, make_outputs, make_site


def lower(graph: Graph, outputs: Sequence[int], bindings: Bindings) -> Program:
    """Return the program that computes the tensors `outputs`.

    The program's inputs are the graph's, except for `bindings.fixed_inputs`. Its outputs are
    `outputs`, followed by the tensors in `bindings.open_ranges`.
    """
    lowering = Lowering(graph, bindings)
    all_outputs = [*outputs, *bindings.open_ranges]
    needed = upstream_of(graph, all_outputs)
    decoder = bindings.decoder
    if decoder:
        # An embedder is a separate graph that computes one of the decoder's inputs.
        for index, embedder in decoder.embedders.items():
            embedding = lower(embedder, embedder.outputs, Bindings(float_type=bindings.float_type))
            lowering.prepend_program(index, embedding)
    if timing := bindings.timing:
        steps = lowering.unroll_time(all_outputs, needed, timing)
        results = []
        for position, values in enumerate(zip(*steps, strict=True)):
            is_observed = position >= len(outputs)  # Its range is measured over all time steps.
            if is_observed or outputs[position] in timing.stacked:
                results.append(lowering.stack_time_steps(values, timing.batch))
            elif outputs[position] in timing.pooled:
                results.append(lowering.pool_time_steps(values[timing.warm_up :], timing.batch))
            else:
                results.append(values[-1])
    else:
        lowering.lower_operations(lowering.list_operations(None, needed), needed)
        results = [lowering.get_value(index) for index in all_outputs]
    program = Program(lowering.nodes, lowering.inputs, results).prune()
    return parallelize_decoder(program, decoder) if decoder else program


class _Block(NamedTuple):
    """The part of a loop's or branch's body that some results depend on."""

    operations: list[Operation]
    needed: set[int]  # Tensor indices.


class Lowering(Emitter):
    """An `Emitter` that also lowers loops, branches and the time steps of streaming models.

    In its methods, `control` is a loop or branch operation, and `needed` holds the indices of the
    tensors that the program's outputs depend on.
    """

    def __init__(self, graph: Graph, bindings: Bindings, order: Sequence[Operation] = ()) -> None:
        super().__init__(graph, bindings)
        self._order = order or execution_order(graph)
        # The operations directly inside each loop or branch, by its index. None is the top level.
        self._children: defaultdict[int | None, list[Operation]] = defaultdict(list)
        for operation in self._order:
            self._children[operation.within].append(operation)
        self._num_unrolled_operations = 0
        self._remaining_visits = 1  # How often the enclosing loops will still reach this point.

    def prepend_program(self, index: int, program: Program) -> None:
        """Compute the input tensor `index` with `program`, whose own input takes its place."""
        (new_input,) = program.inputs
        (result,) = program.outputs
        self.nodes += program.nodes
        position = [value.tensor for value in self.inputs].index(index)
        self.inputs[position] = new_input
        self.values[index] = self.row_lists.reshape(result, self.graph.tensors[index].shape)
        new_input.tensor = index

    def list_operations(
        self, control: Operation | None, needed: Collection[int]
    ) -> list[Operation]:
        """Return the needed operations directly inside `control`, or at the top level for None."""
        children = self._children[control.index if control else None]
        return [child for child in children if any(index in needed for index in child.outputs)]

    def lower_operations(self, operations: Sequence[Operation], needed: Collection[int]) -> None:
        """Lower the operations in order. Loops and branches compute only the `needed` tensors."""
        for operation in operations:
            rule = get_op_def(operation)
            if not rule.is_a(ControlFlowOp):
                self.emit_operation(operation)
            elif rule.is_a(Loop):
                self._lower_loop(operation, needed)
            else:
                self._lower_branch(operation, needed)

    def _iterate_within_limit(self, count: int, body_size: int, description: str) -> Iterator[int]:
        """Yield `range(count)`, and refuse to unroll beyond `MAX_UNROLLED_OPERATORS`.

        The total is extrapolated after each iteration, with the nested and the enclosing loops, so
        an oversized loop fails after its first iteration.
        """
        outer_visits = self._remaining_visits
        for iteration in range(count):
            remaining = outer_visits * (count - iteration)
            size_before = self._num_unrolled_operations
            self._remaining_visits = remaining
            self._num_unrolled_operations += body_size
            yield iteration
            iteration_size = self._num_unrolled_operations - size_before
            if size_before + iteration_size * remaining > MAX_UNROLLED_OPERATORS:
                raise ModelError(
                    f"{description} take more than the limit of {MAX_UNROLLED_OPERATORS:,} "
                    "operators"
                )
        self._remaining_visits = outer_visits

    def unroll_time(
        self, outputs: Sequence[int], needed: Collection[int], timing: TimeUnrolling
    ) -> list[list[Value]]:
        """Lower the graph once per time step, and return the values of `outputs` at each step."""
        graph = self.graph
        frames = {index: self._split_into_frames(index, timing) for index in timing.frame_shapes}
        states = [state for state in graph.states if state.before in needed]
        variables = [index for index in needed if graph.tensors[index].variable]
        step_inputs = [*frames, *(state.before for state in states)]
        # After the first step, only what depends on the frames or on the state is lowered again.
        time_dependent = downstream_of(graph, [*step_inputs, *variables]).intersection(needed)
        first_operations = self.list_operations(None, needed)
        later_operations = [
            operation
            for operation in self.list_operations(None, time_dependent)
            if set(operation.outputs).isdisjoint(step_inputs)
        ]
        results = []
        description = f"{timing.steps:,} time steps"
        for step in self._iterate_within_limit(timing.steps, len(later_operations), description):
            self.values.update({index: values[step] for index, values in frames.items()})
            self.lower_operations(later_operations if step else first_operations, needed)
            results.append([self.get_value(index) for index in outputs])
            self.values.update({old: self._get_next_state(old, new) for old, new in states})
        return results

    def _split_into_frames(self, index: int, timing: TimeUnrolling) -> list[Value]:
        """Split an input along its time axis, into one value per time step."""
        frame_shape = timing.frame_shapes[index]
        sequence = self.get_value(index)
        batch_size = timing.batch if frame_shape[:1] == (timing.batch,) else 1
        frame_size = sequence.size // (batch_size * timing.steps)
        by_step = self.row_lists.reshape(sequence, (batch_size, timing.steps, frame_size))
        frames = self.row_lists.split(by_step, axis=1)
        return [self.row_lists.reshape(frame, frame_shape) for frame in frames]

    def _get_next_state(self, state_input: int, state_output: int) -> Value:
        """Return this time step's state output, reshaped to be the next step's state input."""
        old = self.get_lazy_value(state_input)
        new = self.get_value(state_output)
        if (old.size, old.dtype) != (new.size, new.dtype):
            raise ModelError(
                f"the state {self.graph.describe(state_input)} is {old.dtype} "
                f"{format_shape(old.shape)}, but becomes {new.dtype} {format_shape(new.shape)}"
            )
        return self.row_lists.reshape(new, old.shape)

    def stack_time_steps(self, steps: Sequence[Value], model_batch_size: int) -> Value:
        """Stack one value per time step on a new axis, after the batch axis if there is one."""
        shape = steps[0].shape
        axis = 1 if shape[:1] == (model_batch_size,) else 0
        return self.row_lists.concatenate(steps, (*shape[:axis], len(steps), *shape[axis:]), axis)

    def pool_time_steps(self, steps: Sequence[Value], model_batch_size: int) -> Value:
        """Return each element's maximum over the time steps."""
        axis = 1 if steps[0].shape[:1] == (model_batch_size,) else 0
        inputs = [self.stack_time_steps(steps, model_batch_size), constant(np.array([axis]))]
        return self._emit_helper_op(ReduceExtreme(make_site(*inputs), np.maximum), inputs, None)[0]

    def _encloses(self, control: Operation, operation: Operation) -> bool:
        """Return whether `operation` is inside `control`, at any depth."""
        parent = operation.within
        while parent is not None and parent != control.index:
            parent = self.graph.operations[parent].within
        return parent is not None

    def _find_block(
        self, control: Operation, results: Sequence[int], single_iteration: bool = True
    ) -> _Block:
        """Return the part of `control`'s bodies that the tensors `results` depend on.

        Unless `single_iteration` is set, dependencies are followed into earlier iterations too.
        """
        body_inputs = control_flow_tensors(control).inside if single_iteration else ()
        is_inside = partial(self._encloses, control)
        # The search stops at `body_inputs`. False keeps it out of earlier time steps.
        needed = upstream_of(self.graph, results, is_inside, False, body_inputs)
        return _Block(self.list_operations(control, needed), needed)

    def _lower_loop(self, loop: Operation, needed: Collection[int]) -> None:
        """Unroll a loop if its trip count is constant, and otherwise emit a `DynamicLoop`."""
        condition, operands, loop_variables, (body_results,) = control_flow_tensors(loop)
        condition_needs = self._find_block(loop, [condition], single_iteration=False).needed
        slots = [
            slot
            for slot, index in enumerate(loop_variables)
            if index in needed or index in condition_needs
        ]
        # For each loop variable: its value before the loop, and the tensor with its next value.
        initial = {loop_variables[slot]: self.get_lazy_value(operands[slot]) for slot in slots}
        updates = {loop_variables[slot]: body_results[slot] for slot in slots}
        # Stateful layers keep their state between iterations, but not after the loop.
        state_tensors = self._find_state_tensors(self._children[loop.index])
        initial_states = {index: self.get_lazy_value(index) for index in state_tensors}
        counter_updates = {index: updates[index] for index in updates if index in condition_needs}
        trip_count = self._find_trip_count(loop, initial, counter_updates)
        self.values.update(initial_states)
        if trip_count is None:
            final = self._emit_dynamic_loop(loop, initial, updates)
        else:
            final = self._unroll_loop(loop, trip_count, initial, updates)
            self.values.update(initial_states)
        for slot in slots:
            self._define_control_output(loop, loop.outputs[slot], final[loop_variables[slot]])

    def _unroll_loop(
        self,
        loop: Operation,
        trip_count: int,
        initial: Mapping[int, Value],
        updates: Mapping[int, int],
    ) -> Mapping[int, Value]:
        """Lower the loop's body `trip_count` times, and return the loop variables' final values."""
        body = self._find_block(loop, list(updates.values()))
        outer_trip_count = self.row_lists.trip_count
        description = f"{op_label(loop)}: its {trip_count:,} rounds"
        current = initial
        for _ in self._iterate_within_limit(trip_count, len(body.operations), description):
            self.values.update(current)
            self.row_lists.trip_count = trip_count
            self.lower_operations(*body)
            current = {index: self.get_lazy_value(result) for index, result in updates.items()}
        self.row_lists.trip_count = outer_trip_count
        return current

    def _find_state_tensors(self, operations: Sequence[Operation]) -> set[int]:
        """Return the variable tensors that these operations may change."""
        inputs = (index for op in operations if op.keeps_state for index in op.inputs[1:])
        return {i for i in inputs if i != OMITTED and self.graph.tensors[i].variable}

    def _define_control_output(self, control: Operation, index: int, value: Value) -> None:
        """Record a view of `value` as the tensor `index`, an output of the loop or branch."""
        self.check_output_type(Site(op_label(control), [], {}, []), index, value)
        output = self.row_lists.reshape(self.row_lists.materialize(value), value.shape, control)
        output.tensor = index
        self.values[index] = output

    def _get_condition(self, control: Operation) -> Value:
        """Return the condition's value: one boolean, or for a branch also one integer."""
        value = self.get_value(control.inputs[0])
        allowed_kinds = "b" if get_op_def(control).is_a(Loop) else "bi"
        if value.size != 1 or value.dtype.kind not in allowed_kinds:
            raise ModelError(
                f"{op_label(control)}: its condition is {value.dtype} {format_shape(value.shape)}, "
                "not a "
                "single truth value"
            )
        return value

    def _find_trip_count(
        self, loop: Operation, initial: Mapping[int, Value], updates: Mapping[int, int]
    ) -> int | None:
        """Count the loop's iterations by constant folding. Return None if the data decides them.

        `updates` has only the loop variables that the condition depends on.
        """
        test = self._find_block(loop, loop.inputs[:1])
        body = self._find_block(loop, list(updates.values()))
        current = {index: initial[index] for index in updates}
        for count in range(MAX_ITERATIONS + 1):
            self.values.update(current)
            self.lower_operations(*test)
            condition = self._get_condition(loop)
            if not condition.is_constant:
                return None
            if not condition.array.item():
                return count
            self.lower_operations(*body)
            previous = current
            current = {index: self.get_lazy_value(result) for index, result in updates.items()}
            if all(_is_unchanged(previous[index], current[index]) for index in current):
                raise ModelError(f"{op_label(loop)}: its condition always holds, so it never ends")
            self._num_unrolled_operations += len(test.operations) + len(body.operations)
            if self._num_unrolled_operations > MAX_UNROLLED_OPERATORS:
                break
        raise ModelError(
            f"{op_label(loop)}: it has not ended after {count:,} rounds; the limits are "
            f"{MAX_ITERATIONS:,} rounds and {MAX_UNROLLED_OPERATORS:,} operators"
        )

    def _lower_branch(self, branch: Operation, needed: Collection[int]) -> None:
        """Inline the body that a constant condition selects, or else emit a `DynamicBranch`."""
        _, operands, body_inputs, all_results = control_flow_tensors(branch)
        slots = [slot for slot, index in enumerate(branch.outputs) if index in needed]
        if not slots:
            return
        results_by_body = [[results[slot] for slot in slots] for results in all_results]
        condition = self._get_condition(branch)
        arguments = {
            index: self.get_value(operand)
            for index, operand in zip(body_inputs, operands, strict=True)
            if index in needed
        }
        values: Sequence[Value]
        if condition.is_constant:
            self.values.update(arguments)
            results = results_by_body[select_branches(condition.array, len(results_by_body)).item()]
            self.lower_operations(*self._find_block(branch, results))
            values = [self.get_lazy_value(index) for index in results]
        else:
            any_results = [index for results in results_by_body for index in results]
            inputs, compile_body = self._make_body_compiler(branch, {}, arguments, any_results)
            bodies = [compile_body(results, {}) for results in results_by_body]
            op = DynamicBranch(op_label(branch), bodies)
            values = self._emit_control_node(op, [*inputs, condition], branch)
        for slot, value in zip(slots, values, strict=True):
            self._define_control_output(branch, branch.outputs[slot], value)

    def _emit_dynamic_loop(
        self, loop: Operation, initial: Mapping[int, Value], updates: Mapping[int, int]
    ) -> Mapping[int, Value]:
        """Emit a loop whose trip count depends on the data, and return its final variables."""
        initial = {index: self.row_lists.materialize(value) for index, value in initial.items()}
        condition = loop.inputs[0]
        results = list(updates.values())
        inputs, compile_body = self._make_body_compiler(loop, initial, {}, [condition, *results])
        shape_sources = self._find_shape_sources(loop)
        static_inputs = {
            slot: value.array
            for slot, (index, value) in enumerate(initial.items())
            if index in shape_sources and value.is_constant and value.dtype.kind != "f"
        }
        op = DynamicLoop(
            op_label(loop),
            list(initial.values()),
            static_inputs,
            compile_condition=partial(compile_body, [condition]),
            compile_body=partial(compile_body, results),
        )
        return dict(zip(initial, self._emit_control_node(op, inputs, loop), strict=True))

    def _find_shape_sources(self, loop: Operation) -> set[int]:
        """Return the tensors whose values decide a shape inside the loop."""
        is_inside = partial(self._encloses, loop)
        shape_operands = [
            op.input(slot) for op in self._order if is_inside(op) for slot in get_op_def(op).static
        ]
        return upstream_of(
            self.graph, shape_operands, lambda op: is_inside(op) and get_op_def(op).reads_values
        )

    def _emit_control_node(
        self, op: DynamicLoop | DynamicBranch, inputs: Sequence[Value], control: Operation
    ) -> Sequence[Value]:
        # Its backward pass adds to the gradient of every input, and overwrites none.
        op.accumulates = range(len(inputs))
        node = Node(op, inputs, make_outputs(op, inputs), op_label(control), control)
        self.nodes.append(node)
        return node.outputs

    def _make_body_compiler(
        self,
        control: Operation,
        loop_variables: Mapping[int, Value],
        arguments: Mapping[int, Value],
        results: Sequence[int],
    ) -> tuple[list[Value], BodyCompiler]:
        """Return the inputs of a dynamic loop or branch, and a function that compiles its bodies.

        The inputs are the loop variables, then the branch arguments and the outer values that the
        bodies read, apart from constants. Every compiled body takes all of these inputs.
        """
        graph = self.graph
        order = self._order
        bindings = replace(self.bindings, open_ranges=())
        enclosed = [operation for operation in order if self._encloses(control, operation)]
        defined_inside: set[int] = set()
        for operation in (control, *enclosed):
            defined_inside.update(operation.outputs, operation.options.get("inside", ()))
        captured = sorted(self._find_block(control, results).needed - defined_inside)
        Site(op_label(control), [], {}, []).require_supported(
            self._find_state_tensors(enclosed).isdisjoint(captured),
            "a stateful layer in a loop or branch that depends on the samples",
        )
        outer_values = {**arguments, **{index: self.get_value(index) for index in captured}}
        inputs = dict(loop_variables)
        inputs.update((i, value) for i, value in outer_values.items() if not value.is_constant)

        def compile_body(outputs: Sequence[int], static_inputs: StaticInputs) -> Program:
            body = Lowering(replace(graph, inputs=()), bindings, order)
            body.values = dict(outer_values)
            placeholders = []
            for slot, (index, value) in enumerate(inputs.items()):
                varies = value.varies or index in loop_variables
                placeholder = Value(value.shape, value.dtype, varies, gradient_offset=slot)
                placeholders.append(placeholder)
                if slot in static_inputs:
                    body.values[index] = constant(static_inputs[slot][0, ...])
                else:
                    body.values[index] = placeholder
            body.lower_operations(*body._find_block(control, outputs))
            output_values = [body.get_value(index) for index in outputs]
            return Program(body.nodes, placeholders, output_values).prune()

        return list(inputs.values()), compile_body


def _is_unchanged(old: Value, new: Value) -> bool:
    if old is new:
        return True
    return old.is_constant and new.is_constant and np.array_equal(old.array, new.array)
